"""Decides when the program stops, and holds what commands see while it is stopped.

Start with `state.py`: its `Debugger` is the first argument of every command. A command resumes the program by giving
it a `StopCondition` (`stop_condition.py`). The `Controller` (`controller.py`) observes the program's runs, and pauses
at a run's start, at a node or at a run's end when that condition, a breakpoint or a filter says so.

A held step is a lightly watched one whose run ends before its update is made. `retry` and `skip` act on it.
"""

from tfdbg_cli.debugger.state import Debugger

__all__ = ["Debugger"]
