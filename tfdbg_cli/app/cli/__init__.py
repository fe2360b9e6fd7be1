"""The command line. `entry` parses it, and each form (`check`, `debug`, `diff`, `record`) has a file of its own."""

from tfdbg_cli.app.cli.entry import main

__all__ = ["main"]
