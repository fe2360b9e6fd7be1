"""What the rules about weights, gradients and modes know of a training job.

Start with `rule.py`, their base class. `step.py` finds a run's weights and updates, from the values in `samples.py`.
"""
