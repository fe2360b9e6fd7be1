"""Watches JAX programs, whether jitted or eager.

Start at `wrappers`, which hooks JAX and hands each computation that it dispatches to `eager.tracer`. That passes a
jitted call on to `graph`, and asks `training` which step each run belongs to. `repeats` keeps a light loop
on `jit`'s fast path. Only the files named `internals` use private names.
"""
