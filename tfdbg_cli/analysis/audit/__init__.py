"""Finds the mistakes that spoil training and never make a NaN. Each kind has a rule, which reads the shared trace.

Start with `rule.py`, which says what a rule is. `audit.py` runs the rules over a job, and `rules/` holds them.
"""
