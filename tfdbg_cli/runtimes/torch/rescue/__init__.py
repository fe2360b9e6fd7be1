"""Finds the rows of a held step's batch that are to blame for its fault or spike, for the command `samples`.

Start with `batch.py`, which knows the rows and runs the trials. `search.py` decides which rows each trial replaces,
and `loaders.py` remembers the data set indices of the batches that a DataLoader has returned.
"""
