"""The trace: one model of a run, which every adapter fills and every command reads. It knows no framework.

Read these first, in this order:

- `model`: a Node is an op in the program, an Execution is one time that it ran, and Tensors join executions.
- `run`: a Run is one call of the program, with its feeds, executions and results.
- `control`: an adapter reports a run to an Observer, whose Plan says how much to capture.

The other modules fill in the details:

- `ops/`: what an op does, in words that are the same for every framework.
- `values`, `statistics` and `tensor_files`: the numpy arrays behind tensors, their statistics, and files of them.
- `store` and `garbage`: which values stay in memory, and when the others are freed.
- `source` and `raw_stack`: the lines of code that made a node.
- `edits`: values that the user injects.
- `faults`: a cheap test of whether a run needs to be searched for a fault.
- `health`: the loss, gradient norms and other figures of each training step.
- `facts`: what an audit needs to know and no op shows.
- `ranks`: where each rank of a job is, and the collective that it waits in.
- `run_names`: what screens call a run, such as `step 7`.
- `profile`: the times that a runtime's own profiler measured.
"""
