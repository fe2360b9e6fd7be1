"""Really runs code under torch.compile, in the modes that trace every op and so hand the program the eager result.

Start at `calls`, which makes a side run of each compiled call before the eager one. `snapshot` undoes what the side run
changed, `backend` collects the graphs that it called, and `fx_graph` runs those again to compare and bisect them.
"""
