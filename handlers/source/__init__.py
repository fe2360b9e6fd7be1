"""Commands that tie nodes and tensors to the Python code that made them.

Start at `source_map.py`, the index from source lines to nodes, and then `source_print.py`.
"""
