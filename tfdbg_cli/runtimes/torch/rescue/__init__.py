"""What can be done with a step that is held before its update, for `samples`, `skip` and `retry`.

Start with `batch.py`, which knows the rows and runs the trials. `search.py` decides which rows each trial replaces,
and `loaders.py` remembers the data set indices of the batches that a DataLoader has returned. `pending.py` is the
held step itself, which can be tried with a changed batch, or dropped. `replicas.py` shares a retry's gradients.
"""
