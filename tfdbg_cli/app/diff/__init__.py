"""Runs the two sides of `diff`, and hands their runs to `analysis/diff/`, which compares them.

Start at `comparison.py`. `sides.py` runs a model or a script, or reads a recording, and `objects.py` does the same for
a Python object. `prompt.py` opens the debugger on the result.
"""
