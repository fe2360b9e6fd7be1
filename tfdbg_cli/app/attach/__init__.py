"""Attaching to a running job.

In the job, `host.py` opens the process's socket and lends a debugger to its clients, and `unattended.py` gives `check`
and `record` a debugger to lend. In the client, `finding.py` turns a PID or a folder into a job.
"""
