"""What the adapters of eager runtimes share. Such a runtime calls us back op by op, and cannot run an op again.

Start at `builder`, which turns those calls into runs. `evidence` keeps the values that explain a NaN, `identities`
maps immutable natives to Tensors, and `inline` shows a compiled function inside the eager run that called it.
"""
