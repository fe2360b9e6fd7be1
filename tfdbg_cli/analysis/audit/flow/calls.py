"""Tells apart the Python calls behind the ops, and names the lines that led to one."""

from dataclasses import replace

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.calls import calls_of
from tfdbg_cli.trace.source import Frame, is_user_file


def call_site(execution: Execution, *, of_user: bool = False) -> object:
    """Equal for the ops that one call is made of, and for those of its repeats. `of_user` leaves libraries out."""
    if calls := calls_of(execution.node):
        return tuple((id(code), offset) for code, offset in calls if not of_user or is_user_file(code.co_filename))
    frames = execution.node.frames()
    return tuple((frame.file, frame.line) for frame in frames if not of_user or is_user_file(frame.file))


def with_callers(place: Place, label: str) -> list[Place]:
    """A place, and then the user's lines that led to it, innermost first. The mistake may be in what they pass."""
    outer = dict.fromkeys(line for line in reversed(place.callers) if line != place.line)
    return [replace(place, label=label), *(Place.at([Frame(*line)], "called from here") for line in outer)]
