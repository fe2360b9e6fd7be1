"""Finds out what depends on what, by replaying a step's forward pass with an input changed.

A replay repeats the trace's ops on copies of their values. It runs none of the program's Python, and reuses the random
numbers that the step drew, so the job's weights, buffers, gradients and generators stay as they were.

Start with `rule.py`, which chooses the runs. `tape.py` keeps what a replay needs, `replay.py` makes one, and
`anatomy.py` finds a model's inputs, predictions and targets. `samples.py` changes rows, `tokens.py` changes tokens,
and `leaks.py` finds where a later token gets through.
"""
