"""The pieces that screens are built from. Nothing here is a command, or knows the debugger.

Start at `layout.py` for prose, `table.py` for tables, and `formatting.py` for numbers, shapes and links.
"""
