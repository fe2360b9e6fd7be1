"""Commands that resume or end the program, and the screens that open when it stops.

Start at `resume.py` for `run`, and at `stops.py` for the choice of screen at a stop.
"""
