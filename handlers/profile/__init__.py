"""Commands that show where a profiled run's time and memory went. `analysis/profile` computes the figures.

Start at `profile.py`, which parses the flags and picks a screen.
"""
