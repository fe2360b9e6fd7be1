"""Runs a model one node at a time, so that every tensor can be seen and edited.

`program.py` turns the graph into instructions, and `interpreter.py` runs them under a tracer; start there.
`kernels.py` computes one instruction on the real runtime.
"""
