"""Commands that span several runs: the health of training, a tensor's history, watches, and listing or saving runs.

Start at `health.py` or `watches.py`.
"""
