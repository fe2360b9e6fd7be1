"""The PyTorch adapter: it traces the forward pass, the backward pass and the update.

Start at `adapter`, which wraps a module or a function, or installs the hooks for a whole script. From there:

- `hooks` intercepts ops, module calls, backward passes and optimizer steps, and passes them on;
- `tracer` holds one thread's state, and starts and finishes its runs;
- `capture` turns each op into an Execution with its Tensors;
- `deferral` puts that off under `check`, until a value is not finite;
- `training` follows steps, gradients and updates, and decides what a run's results are;
- `light` runs the job natively under `--light`, and gives the tracer only the steps that need it;
- `internals` holds the private names of torch that the rest relies on.
"""
