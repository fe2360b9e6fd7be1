"""What the interpreter knows about the Python call behind an op. A recording does not keep this."""

import dis
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from types import CodeType

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.source import Frame, is_user_file


@dataclass(frozen=True)
class Call:
    drops_result: bool  # nothing takes what it returns
    keywords: frozenset[str] | None  # the names of its keyword arguments; None if they come from `**`


def call_site(execution: Execution, *, of_user: bool = False) -> object:
    """Equal for the ops that one call is made of, and for those of its repeats. `of_user` leaves libraries out."""
    if calls := _calls(execution):
        return tuple((id(code), offset) for code, offset in calls if not of_user or is_user_file(code.co_filename))
    frames = execution.node.frames()
    return tuple((frame.file, frame.line) for frame in frames if not of_user or is_user_file(frame.file))


def with_callers(place: Place, label: str) -> list[Place]:
    """A place, and then the user's lines that led to it, innermost first. The mistake may be in what they pass."""
    outer = dict.fromkeys(line for line in reversed(place.callers) if line != place.line)
    return [replace(place, label=label), *(Place.at([Frame(*line)], "called from here") for line in outer)]


def _calls(execution: Execution) -> Sequence[tuple[CodeType, int]]:
    """Only the stacks that were captured from the interpreter have `calls`."""
    calls = getattr(execution.node.stack, "calls", None)
    return calls() if calls else ()


def drops_result(execution: Execution) -> bool:
    """Whether nothing takes what the user's call returns. A graph's stack, which has no bytecode, answers itself."""
    if own_answer := getattr(execution.node.stack, "drops_result", None):
        return bool(own_answer())
    of_user = [call for call in _calls(execution) if is_user_file(call[0].co_filename)]
    return bool(of_user) and _call_at(*of_user[-1]).drops_result


def may_pass(execution: Execution, *keywords: str) -> bool:
    """Whether the innermost call on the op's stack may have one of these keyword arguments."""
    calls = _calls(execution)
    given = _call_at(*calls[-1]).keywords if calls else frozenset()
    return given is None or not given.isdisjoint(keywords)


@lru_cache(maxsize=1024)
def _call_at(code: CodeType, offset: int) -> Call:
    # Python 3.11 may make a call from the PRECALL before it, and a frame's offset may point into a call's cache.
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    at = sum(instruction.offset <= offset for instruction in instructions) - 1
    at += instructions[at].opname == "PRECALL"
    call, earlier = instructions[at], instructions[at - 1 - (instructions[at - 1].opname == "PRECALL")]
    is_dropped = call.opname.startswith(("CALL", "BINARY_OP")) and instructions[at + 1].opname == "POP_TOP"
    if call.opname == "CALL_FUNCTION_EX":
        return Call(is_dropped, None)
    has_names = earlier.opname == "KW_NAMES" or call.opname == "CALL_KW"
    return Call(is_dropped, frozenset(code.co_consts[earlier.arg or 0] if has_names else ()))
