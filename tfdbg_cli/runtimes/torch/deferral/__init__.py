"""Puts off building the trace under `check`, where most runs are healthy and nobody reads theirs.

Every op is still checked when it runs. At the first value that is not finite, all that was put off joins the trace,
which is then what it would have been all along. Of the three ways to put work off, each is cheaper than the one before,
and suits fewer programs:

- `backlog` makes an op's node, and notes where its tensors lie;
- `op_log` only holds the tensors of small ops, inside modules and the backward pass;
- `repeats` does not even start a run that repeats the last one and computes no gradients.
"""
