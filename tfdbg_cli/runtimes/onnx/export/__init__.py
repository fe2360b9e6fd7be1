"""Writes what `repro` exports: one faulty node (`node.py`), or the nodes where two runs differ (`difference.py`)."""
