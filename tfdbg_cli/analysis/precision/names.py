"""Translates between a trace's names for nodes and those that a model's file has, which converters go by."""

from collections.abc import Iterable, Sequence

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.ops.kinds import OpKind


def names_in_file(nodes: Iterable[Node], graph: Sequence[Node]) -> dict[str, list[str]]:
    """For each node, the names that it may have. In a loop or branch they lack our prefix, and may start with /."""
    holders = sorted((f"{node.name}/" for node in graph if node.kind is OpKind.CONTROL), key=len, reverse=True)
    names = {}
    for node in nodes:
        holder = next((prefix for prefix in holders if node.name.startswith(prefix)), None)
        inner = node.name.removeprefix(holder).partition("/")[2] if holder else ""
        names[node.name] = [inner, f"/{inner}"] if inner else [node.name]
    return names


def nodes_named(names: Iterable[str], graph: Sequence[Node]) -> set[str]:
    """The trace's names for nodes that are named in either way. Raises BadInput for a name that no node has."""
    known = {node.name: [node.name] for node in graph}
    for name, spellings in names_in_file(graph, graph).items():
        for spelling in spellings:
            known.setdefault(spelling, []).append(name)
    found: set[str] = set()
    for name in names:
        if name not in known:
            raise BadInput(f'The model has no node "{name}" to keep in float32.{did_you_mean(name, known)}')
        found.update(known[name])
    return found
