"""Commands that span several runs: setting watches, plotting a tensor's history, and listing or saving runs.

Start at `watches.py`.
"""
