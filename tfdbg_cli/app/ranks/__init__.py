"""Makes one job of many processes.

Start with `job.py`. Each process has a `monitor.py`, which posts its state on the job's `board.py`, and `network.py`
carries the posts between machines. `following.py` runs the same tfdbg command in the ranks that a script starts, and
`answers.py` brings their verdicts to one of them. `gate.py` pauses the ranks together, and `turns.py` gives the prompt
to one. `shared_step.py` has them all skip or retry a step.
"""
