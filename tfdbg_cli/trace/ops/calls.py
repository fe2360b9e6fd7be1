"""The facts about an op that its data flow cannot give, since they are in the Python call that made it.

An eager op's result may leave the trace, as through `numpy()`, so having no reader does not show that it was dropped.
And JAX gives an index op the same mode whether the program asked for it or not. An adapter reports these facts through
the stack that it gives a node. They are read from the interpreter's instructions, so no source text and no variable's
name has a part in them. A recording does not keep them.
"""

import dis
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from types import CodeType

from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.source import Stack, is_user_file

Calls = Sequence[tuple[CodeType, int]]  # the code and the instruction offset of each frame, outermost first


@dataclass(frozen=True)
class CallFacts:
    drops_result: bool  # nothing takes what the user's call returns
    chooses_mode: bool  # the call may say what is to happen at an index that is out of range
    # Where the program made the op's layer, if a trainer runs that layer with no line of the program's in between.
    layer_made_at: Stack | None = None


def calls_of(node: Node) -> Calls:
    """Empty unless the node's stack was captured from the interpreter."""
    calls = getattr(node.stack, "calls", None)
    return calls() if calls else ()


def call_facts(node: Node) -> CallFacts | None:
    """None if they are not known. An adapter whose stacks hold only lines gives them as the stack's `call`."""
    given: CallFacts | None = getattr(node.stack, "call", None)
    return given or facts_of_calls(calls_of(node))


def facts_of_calls(calls: Calls) -> CallFacts | None:
    if not calls:
        return None
    of_user = next((call for call in reversed(calls) if is_user_file(call[0].co_filename)), None)
    return CallFacts(of_user is not None and _read(*of_user).drops_result, _read(*calls[-1]).chooses_mode)


@lru_cache(maxsize=1024)
def _read(code: CodeType, offset: int) -> CallFacts:
    # Python 3.11 may make a call from the PRECALL before it, and a frame's offset may point into a call's cache.
    instructions = [found for found in dis.get_instructions(code) if found.opname != "EXTENDED_ARG"]
    at = sum(instruction.offset <= offset for instruction in instructions) - 1
    at += instructions[at].opname == "PRECALL"
    call, earlier = instructions[at], instructions[at - 1 - (instructions[at - 1].opname == "PRECALL")]
    is_dropped = call.opname.startswith(("CALL", "BINARY_OP")) and instructions[at + 1].opname == "POP_TOP"
    has_keywords = earlier.opname == "KW_NAMES" or call.opname == "CALL_KW"
    keywords = code.co_consts[earlier.arg or 0] if has_keywords else ()
    return CallFacts(is_dropped, call.opname == "CALL_FUNCTION_EX" or "mode" in keywords or "fill_value" in keywords)
