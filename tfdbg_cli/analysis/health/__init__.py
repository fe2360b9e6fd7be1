"""Reads a job's health log (`trace/health.py`): its loss, gradient norms and other figures, step by step.

Start at `weights`, which makes the table of one step, and `spikes`, which finds the steps that stand out.
`from_statistics` works out a log for runs that carry no figures, and `divergence` compares the logs of two jobs.
"""
