"""Compares the ranks of one job. `hangs.py` names the rank that the others wait for."""
