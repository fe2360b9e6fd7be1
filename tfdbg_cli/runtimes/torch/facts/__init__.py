"""Gathers what an audit needs and no op shows. None of it runs in any other mode.

Start with `gatherer.py`. `weights.py` follows each weight, and `graphs.py` the autograd graphs that stay alive.
"""
