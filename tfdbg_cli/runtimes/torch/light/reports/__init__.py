"""Shows a suspect step to the observer.

Start at `report`. `full` drives the op-by-op tracer, and `recompute` makes a large model's bad update again.
"""
