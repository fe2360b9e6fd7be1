"""Commands that set and remove watches."""

from collections.abc import Sequence
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted, did_you_mean
from tfdbg_cli.core.protos.debug_pb2 import DebugTensorWatch
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import node_names, tensor_names
from tfdbg_cli.handlers.render.layout import dim, spaced
from tfdbg_cli.recording.debug_ops import DEBUG_OPS, IDENTITY
from tfdbg_cli.recording.watcher import EVERY_NODE, EVERY_SLOT, watch_target
from tfdbg_cli.shell.declare import ArgumentKind, Flag, command
from tfdbg_cli.shell.kinds import as_typed
from tfdbg_cli.shell.output import Output
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.run import Capability, Run


def _watched_targets(debugger: Debugger) -> list[str]:
    return [watch_target(watch) for watch in debugger.watcher.watches]


Target = Annotated[
    str, ArgumentKind("NODE[:SLOT]", as_typed, lambda debugger: node_names(debugger) + tensor_names(debugger))
]
Watched = Annotated[str, ArgumentKind("NODE[:SLOT]", as_typed, _watched_targets)]
DebugOpName = Annotated[str, ArgumentKind("OP", as_typed, lambda debugger: DEBUG_OPS)]
Url = Annotated[str, ArgumentKind("URL", as_typed)]


@command(family="Watch")
def watch(
    debugger: Debugger,
    target: Target | None = None,
    *,
    op: Annotated[Sequence[DebugOpName], Flag("-o", help="a debug op; DebugIdentity if none is given")] = (),
    url: Annotated[Sequence[Url], Flag("-u", help="record each run in this folder or fsspec URL")] = (),
    tolerate: Annotated[bool, Flag(help="only warn if the watch cannot be set")] = False,
) -> Output:
    """Watch a node's output, or a tensor, in every run from here on; with no argument, list the watches.

    Runs that are otherwise unwatched then keep that tensor, for `history` and `runs`. `*` watches every node.
    DebugIdentity keeps the value. DebugNanCount and DebugNumericSummary each add a tensor named TENSOR:OP.
    """
    if target is not None:
        debugger.require(Capability.LIVE, "watch")
        name, slot = _node_and_slot(debugger.run, target)
        added = DebugTensorWatch(
            node_name=name,
            output_slot=slot,
            debug_ops=op or [IDENTITY],
            debug_urls=url,
            tolerate_debug_op_creation_failures=tolerate,
        )
        if warning := debugger.watcher.add(added, debugger.live_run):
            return _listing(debugger, RichLine(Span(warning, Style.WARNING)))
    return _listing(debugger)


def _node_and_slot(run: Run, target: str) -> tuple[str, int]:
    """Split `NODE[:SLOT]`. A tensor whose own name ends in `:N` is kept whole, unless NODE names a node."""
    name, _, slot = target.rpartition(":")
    is_slot = name and slot.isdecimal() and len(slot) < 9
    if is_slot and (not run.named(target) or any(node.name == name for node in run.nodes())):
        return (target, 0) if target in run.feeds else (name, int(slot))
    return target, EVERY_SLOT if target == EVERY_NODE else 0


@command(family="Watch")
def unwatch(debugger: Debugger, target: Watched | None = None) -> Output:
    """Remove the watches on a node, or on one of its outputs; with no argument, all of them."""
    watches = debugger.watcher.watches
    remaining = [
        entry for entry in watches if target not in (None, entry.node_name, f"{entry.node_name}:{entry.output_slot}")
    ]
    if target is not None and len(remaining) == len(watches):
        raise BadArguments(
            f"{target} is not watched.{did_you_mean(target, _watched_targets(debugger))} (watch lists what is)"
        )
    debugger.watcher.watches = remaining
    return _listing(debugger)


def _listing(debugger: Debugger, *above: RichLine) -> Output:
    watches = debugger.watcher.watches
    lines = [RichLine(f"{counted(len(watches), 'watch', 'watches')}:" if watches else "No watches.")]
    for entry in watches:
        target = f"{entry.node_name}:{entry.output_slot}"
        parts: list[str | Span] = [
            watch_target(entry),
            dim(" ".join(entry.debug_ops)),
            *(f"→ {url}" for url in entry.debug_urls),
        ]
        lines.append(RichLine("  ", spaced(*parts, link("[unwatch]", f"unwatch {quote(target)}"), gap="  ")))
    data = [
        {
            "node_name": entry.node_name,
            "output_slot": entry.output_slot,
            "debug_ops": list(entry.debug_ops),
            "debug_urls": list(entry.debug_urls),
            "tolerate_debug_op_creation_failures": entry.tolerate_debug_op_creation_failures,
        }
        for entry in watches
    ]
    return Output([*above, *lines], data)


COMMANDS = [watch, unwatch]
