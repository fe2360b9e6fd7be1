"""Compares compiled code with the same ops run one by one, whatever the compiler.

Start at `graph`, which has what an adapter provides. `bisection` finds the op where the two part, `faults` puts a NaN
that only the compiled code has into a run, and `replayed` serves the runtimes whose calls are replayed node by node.
"""
