"""The commands for a job of many ranks. Start with `commands.py`; `screens.py` draws the table and a hang."""
