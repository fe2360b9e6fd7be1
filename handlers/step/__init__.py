"""The stepper: commands that move through a run node by node, set breakpoints and replace values.

Start at `stepping.py`. `stepper_screen.py` draws what is shown at each node, and `rescue.py` has the commands for a
step that is held before its update.
"""
