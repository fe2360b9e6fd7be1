"""The state machine: run-start, stepping and run-end."""

from tfdbg_cli.debugger.state import Debugger

__all__ = ["Debugger"]
