"""Light watching: the job runs natively, what crosses each step's edges is checked, and a bad step is replayed.

Start at `watcher`, which follows one thread from step to step. Around it:

- `entry_points` sets it on a script or a wrapped call;
- `mode`, `hooks` and `scalers` pass it the calls made outside any module, which `calls` classifies;
- `runs` starts and ends runs, and decides how each is watched; `step` holds the open one;
- `tape` keeps those calls, and `state` and `models` what they began with, so that `replay` can make them again;
- `edges` checks a step's outputs, loss and gradients, and `updates` its new weights; `ranks` is for FSDP;
- `report` shows a suspect step to the observer, through the op-by-op tracer that `full` drives;
- `recompute` makes a large model's bad update again, since no replay can.

What the debugger can do with a step that is held before its update is in `rescue`.
"""
