"""Light watching: the job runs natively, what crosses each step's edges is checked, and a bad step is replayed.

Start at `watcher`, which follows one thread from step to step. Around it:

- `entry_points` sets it on a script or a wrapped call, and `hooks/` passes it the calls made outside any module;
- `runs` starts and ends runs, and decides how each is watched;
- `writes` and `updates` follow what a step changes in place, and its new weights;
- `routine` is the fast path, for a healthy step that makes the same calls as the one before;
- `tape/` keeps the calls so that they can be made again, `checks/` finds the steps that need that, and `reports/` shows
  those steps to the observer.

What the debugger can do with a step that is held before its update is in `rescue`.
"""
