"""Runtimes that are built on the public `tfdbg_cli.plugin` alone, as another package's would be.

Start with a runtime's `declaration.py`. Both runtimes leave the program's own call as it is, and get the tensors inside
by running each op as a model of its own; `op_graph.py` has what they share.
"""
