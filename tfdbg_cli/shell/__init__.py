"""The command language: how a typed line becomes a call of a command, and what the command gives back.

Start with `declare.py`, which turns an annotated function into a command, and `dispatcher.py`, whose `Shell` runs a
line. A line passes through `tokens.py`, `parser.py` and `kinds.py`. The result is an `Output` (`output.py`) of rich
text (`text.py`), which `pages.py` keeps for scrolling and searching. Nothing here imports a screen toolkit.
"""
