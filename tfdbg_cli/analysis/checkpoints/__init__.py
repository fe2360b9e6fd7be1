"""Checkpoints, which have weights and no nodes: `faults.py` finds a NaN in one, and `comparison.py` compares two.

Both go through a weight piece by piece and keep only figures, so their memory does not grow with the checkpoint.
"""
