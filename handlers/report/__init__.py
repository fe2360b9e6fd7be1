"""Findings as HTML: a page to share, and the same pieces in a notebook.

`subjects.py` turns a finding, a comparison, an audit or a tensor into the pieces of `pieces.py`, and `html.py` fills
the templates with them.
"""
