"""`tfdbg mcp`: the debugger as tools for a coding agent.

Start with `tools.py`. Every program runs in a child process (`children.py`), so nothing that it prints, and no crash
of it, can reach the protocol's stream. `bounds.py` cuts answers to a size that suits an agent.
"""
