"""Reads the folders that TensorFlow's tfdbg v1 dumps, without TensorFlow.

Start with `dumps`, which builds runs from them. `events` reads a single file, and `graph` the dumped graph.
"""
