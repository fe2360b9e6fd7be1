"""Commands that set and remove breakpoints."""

from typing import Annotated

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted, did_you_mean
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.breakpoints import Breakpoint, Condition, Place, parse_place
from tfdbg_cli.handlers.arguments import node_names
from tfdbg_cli.handlers.render.layout import dim
from tfdbg_cli.shell.declare import ArgumentKind, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output
from tfdbg_cli.shell.text import RichLine, link
from tfdbg_cli.shell.tokens import tokenize
from tfdbg_cli.trace.run import Capability


def _place_completions(debugger: Debugger) -> list[str]:
    return [*node_names(debugger), *dict.fromkeys(node.op for node in debugger.run.nodes()), "if"]


Where = Annotated[str, ArgumentKind("[PLACE] [if CONDITION]", as_typed, _place_completions, expression=True)]


@command(aliases=["b"], family="Step", needs=Capability.STEP)
def break_(debugger: Debugger, where: Where = "") -> Output:
    """Stop after a node; with no argument, list the breakpoints.

    PLACE is a node, a tensor, an op type, a scope, a glob, a regular expression or FILE:LINE.
    CONDITION is Python over each output's min, max, absmax, mean, std, size, shape, dtype and value, its counts nan
    and inf, and the numbers iteration and run. Examples: `break if nan`, `break Softmax if max > 0.99`.
    """
    words = tokenize(where)
    if not words:
        return _listing(debugger)
    keyword = next((word for word in words if word.text == "if" and not word.quoted), None)
    place_text = " ".join(word.text for word in words if keyword is None or word.start < keyword.start)
    condition = Condition(where[keyword.end :].strip()) if keyword else None
    place, remark = _checked_place(debugger, place_text) if place_text else (None, "")
    number = max((existing.number for existing in debugger.breakpoints), default=0) + 1
    added = Breakpoint(number, place, condition)
    debugger.breakpoints.append(added)
    return Output([RichLine(f"Breakpoint {number}: {added}", dim(remark))], _breakpoint_data(added), remark=True)


def _checked_place(debugger: Debugger, text: str) -> tuple[Place, str]:
    """Parse a breakpoint's place. Also returns a remark on how many nodes it matches."""
    run = debugger.return_to_live_run()
    nodes = run.nodes()
    place = parse_place(text, nodes)
    count = sum(map(place.fits, nodes))
    if count:
        return place, f"  ({counted(count, 'node')})"
    # Matching nothing is an error only when all the nodes are known. Eager code, or a script's next model, may yet
    # run a node that matches.
    hint = did_you_mean(text, [*(node.name for node in nodes), *{node.op for node in nodes}])
    if run.graph.nodes and not debugger.sees_whole_program:
        raise BadArguments(f'No node, op type, scope or line fits "{text}".{hint} (list_sorted_nodes shows the nodes)')
    return place, f"  (pending: no node fits so far.{hint})"


def _listing(debugger: Debugger) -> Output:
    lines = [
        RichLine(
            f"{entry.number:>3}  {entry}  ",
            dim(counted(entry.hits, "hit") + "  "),
            link("delete", f"delete {entry.number}"),
        )
        for entry in debugger.breakpoints
    ]
    empty = RichLine("No breakpoints. Try: break NODE, or ", link("break if nan", "break if nan"))
    return Output(lines or [empty], list(map(_breakpoint_data, debugger.breakpoints)))


def _breakpoint_data(entry: Breakpoint) -> dict[str, object]:
    return {"number": entry.number, "breakpoint": str(entry), "hits": entry.hits}


@command(family="Step")
def delete(debugger: Debugger, numbers: list[int] | None = None) -> Output:
    """Remove breakpoints by number; with no number, all of them."""
    known = [entry.number for entry in debugger.breakpoints]
    for number in numbers or ():
        if number not in known:
            raise BadArguments(f"No breakpoint {number}. (break lists them)")
    deleted = set(numbers or known)
    debugger.breakpoints = [entry for entry in debugger.breakpoints if entry.number not in deleted]
    return Output([RichLine(f"Deleted {counted(len(deleted), 'breakpoint')}.")], sorted(deleted), remark=True)


COMMANDS = [break_, delete]
