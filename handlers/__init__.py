"""The commands. A handler takes parsed arguments and returns an `Output` of rich text and data; it never prints.

Start at `catalog.py`, which lists every command. Each family in `help` has a folder: `run`, `inspect`, `step`,
`explain`, `source`, `watch` and `profile`. They share `render`, for tables and layout, and the kinds of argument in
`arguments.py` and `expressions.py`.
"""
