"""Says where the time, memory and arithmetic of profiled runs went. The `profile` command shows the result.

Start with `costs`, a table with one row for each node. `views` arranges those rows as a tree, `report` filters and
sorts the tree, and `exports` writes it to files. `flops` and `memory` estimate what no profiler measures.
"""
