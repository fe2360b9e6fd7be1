"""Watches JAX programs, whether jitted or eager.

Start at `wrappers`, which hooks JAX and hands each computation that it dispatches to `eager.tracer`. That passes a
jitted call on to `graph`, and asks `training` which step each run belongs to. Only `internals` uses private names.
"""
