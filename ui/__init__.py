"""The front ends: full screen, line mode and batch. They reach the debugger only through the service's `Client`.

Start with `frontend.py`, the loop that all of them run at a stop, and `choose.py`, which picks one. The full screen is
`full_screen.py` (events), `view.py` (what is shown), `editor.py` (the command line) and `display.py` (the terminal).
Line mode is `line_mode.py`, and scripts and `--json` use `batch.py`.
"""
