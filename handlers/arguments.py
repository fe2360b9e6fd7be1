"""The kinds of argument that commands share: tensors, slices, nodes and filters."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Annotated

import numpy as np

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted, did_you_mean, format_index
from tfdbg_cli.handlers.slices import Index, parse_index, split_slice
from tfdbg_cli.handlers.variable_names import tensors_called
from tfdbg_cli.recording.runs import find_run
from tfdbg_cli.shell.kinds import ArgumentKind
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.run_names import run_name
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger

_NUMBER = r"\d{1,18}"
# What may follow a tensor's name to pick one of its values: @runN, @rankN, @ITERATION and #VERSION, in that order.
_QUALIFIERS = re.compile(
    rf"(?:@run(?P<run>{_NUMBER}))?(?:@rank(?P<rank>{_NUMBER}))?"
    rf"(?:@(?P<iteration>{_NUMBER}(?:,{_NUMBER})*))?(?:#(?P<version>{_NUMBER}))?\Z"
)
_NODE_AND_SLOT = re.compile(rf"(?P<node>.+):(?P<slot>{_NUMBER})(?::Debug\w+)?", re.DOTALL)


@dataclass(frozen=True)
class Selection:
    """A tensor, or a slice of one, as the user named it, with the run in which it was found."""

    run: Run
    tensor: Tensor
    index: Index | None = None
    brackets: str = ""  # the index as it was typed
    other_run: int | None = None  # the number of the tensor's run, when that is not the run on screen

    def value(self) -> Value:
        """The selected elements. Raises BadArguments if the slice does not fit, and ValueMissing if none are kept."""
        value = self.tensor.value()
        if self.index is None:
            return value
        index = self.index
        try:
            if self.tensor.dtype == "sequence" and index and type(index[0]) is int:
                value, index = np.asarray(value[index[0]]), index[1:]
            # With an ellipsis, numpy gives an array even for one element, so its dtype is kept.
            return value[index if any(part is ... for part in index) else (*index, ...)]
        except (IndexError, TypeError, ValueError, OverflowError) as error:
            shape = format_index(value.shape)
            raise BadArguments(f"{self.brackets} does not fit {self.tensor.name}, of shape {shape}: {error}.") from None

    def occurrences(self) -> Sequence[Tensor]:
        """Every iteration and version that shares the tensor's name, oldest first."""
        return self.run.named(self.tensor.name) or _search_run(self.run, self.tensor.name) or [self.tensor]

    def numbered(self, number: int | None) -> Selection:
        """The same slice of another of the `occurrences()`. Numbers count from 0, or back from -1."""
        if number is None:
            return self
        found = self.occurrences()
        if not -len(found) <= number < len(found):
            raise BadArguments(
                f"{self.tensor.name} has {counted(len(found), 'value')} in {run_name(self.run)}, "
                f"so their numbers go from 0 to {len(found) - 1}."
            )
        return replace(self, tensor=found[number])


def find_tensor(run: Run, text: str) -> Tensor:
    """Find a tensor by its name, its node's name, `node:slot` or the name of the program's variable that holds it.

    If the name has several values this gives the last, unless `@ITERATION` or `#VERSION` follows it.
    """
    found = _find_in(run, text, _search_run) or _find_in(run, text, tensors_called)
    if found is None:
        raise _no_tensor_error(run, text)
    return found.tensor


def select(debugger: Debugger, text: str) -> Selection:
    """Parse `NAME[SLICE]`. If a tensor's own name ends in brackets, they are not read as a slice."""
    run, runs = debugger.run, debugger.runs
    name, inside = split_slice(text)
    outer, item = split_slice(name)
    for lookup in (Run.named, _search_run, tensors_called):  # the quick, indexed lookup first; then slow searches
        if whole := _find_in(run, text, lookup, runs):
            return whole
        if inside is not None and (sliced := _find_in(run, name, lookup, runs)):
            return replace(sliced, index=parse_index(inside), brackets=f"[{inside}]")
        if inside is not None and item is not None and (sequence := _find_in(run, outer, lookup, runs)):
            if sequence.tensor.dtype != "sequence":
                raise BadArguments(f"Give one slice, such as {outer}[{item}, {inside}]; eval takes several.")
            return replace(sequence, index=parse_index(item) + parse_index(inside), brackets=f"[{item}][{inside}]")
    if text.count("[") != text.count("]") and run.named(text.partition("[")[0]):
        raise BadArguments(f'The brackets in "{text}" do not match.')
    raise _no_tensor_error(run, name or text)


def find_node(run: Run, text: str) -> Node:
    """Find a node by its name, or by the name of a tensor that it makes."""
    found = find_node_or_stored(run, text)
    if isinstance(found, Tensor):
        raise BadArguments(f"No node makes {text}. (list_outputs shows the nodes that read it)")
    return found


def find_node_or_stored(run: Run, text: str) -> Node | Tensor:
    """Find a node as `find_node` does, or else a tensor that no node makes, such as a feed or a weight."""
    if node := _node_named(run, text) or _node_making(run, text):
        return node
    if found := _find_in(run, text, _search_run) or _find_in(run, text, tensors_called):
        return found.tensor.producer.node if found.tensor.producer else found.tensor
    if (slot := _NODE_AND_SLOT.fullmatch(text)) and (node := _node_named(run, slot["node"])):
        return node
    names = [node.name for node in run.nodes()]
    if not names:
        raise BadArguments(f'No node "{text}": none has run yet in {run_name(run)}. (step or run first)')
    near = did_you_mean(text, names)
    raise BadArguments(f'No node "{text}" in {run_name(run)}.{near} (list_sorted_nodes shows all {len(names):,})')


def _find_in(
    shown: Run, text: str, lookup: Callable[[Run, str], Sequence[Tensor]], kept: Sequence[Run] = ()
) -> Selection | None:
    """Look for a tensor in the shown run, and in another of the `kept` runs if the text names one with `@run`."""
    if found := lookup(shown, text):
        return Selection(shown, found[-1])
    qualifiers = _QUALIFIERS.search(text)
    if not qualifiers or not qualifiers[0]:
        return None
    iteration = tuple(map(int, qualifiers["iteration"].split(","))) if qualifiers["iteration"] else None
    asked = int(qualifiers["run"] or shown.number), int(qualifiers["rank"]) if qualifiers["rank"] else shown.rank
    other = find_run(kept, *asked) if asked != (shown.number, shown.rank) else None
    for run in (other, shown) if other else (shown,):
        for tensor in reversed(lookup(run, text[: qualifiers.start()])):
            # A run can read a tensor that an earlier run made, so the producer says which run it belongs to.
            producer = tensor.producer
            number, rank = (producer.run_number, producer.rank) if producer else (run.number, run.rank)
            wanted = [(qualifiers["run"], number), (qualifiers["rank"], rank), (qualifiers["version"], tensor.version)]
            matches = all(not typed or int(typed) == actual for typed, actual in wanted)
            if matches and iteration in (None, tensor.iteration):
                return Selection(run, tensor, other_run=None if number == shown.number else number)
    return None


def _search_run(run: Run, name: str) -> Sequence[Tensor]:
    """Every tensor of this name, including those that `Run.named` does not index.

    Literals, a loop's variables and earlier runs' tensors appear only as inputs of the nodes that read them.
    """
    read = (tensor for execution in run.executions for tensor in execution.inputs if tensor.name == name)
    known = run.named(name)
    others = [tensor for tensor in dict.fromkeys(read) if tensor not in known[:1] and _is_made_outside(tensor, run)]
    return [*others, *known] or _outputs_of_node(run, name)


def _is_made_outside(tensor: Tensor, run: Run) -> bool:
    return tensor.producer is None or tensor.producer.run_number != run.number


def _outputs_of_node(run: Run, text: str) -> Sequence[Tensor]:
    """The tensors that `NODE` or `NODE:SLOT` stands for, one for each time that the node ran."""
    slot = _NODE_AND_SLOT.fullmatch(text)
    readings = [(text, 0)]
    if slot:
        readings.append((slot["node"], int(slot["slot"])))
    for name, number in readings:
        made = (execution.outputs for execution in run.executions if execution.node.name == name)
        if found := [outputs[number] for outputs in made if number < len(outputs)]:
            return found
    return run.named(slot["node"]) if slot and slot["slot"] == "0" else ()


def _node_named(run: Run, name: str) -> Node | None:
    ran = (execution.node for execution in run.executions if execution.node.name == name)
    return next((node for node in run.graph.nodes if node.name == name), None) or next(ran, None)


def _node_making(run: Run, name: str) -> Node | None:
    return next((node for node in run.graph.nodes if name in node.outputs), None)


def _no_tensor_error(run: Run, text: str) -> BadArguments:
    qualifiers = _QUALIFIERS.search(text)
    name = text[: qualifiers.start()] if qualifiers else text
    if qualifiers and qualifiers["run"] and int(qualifiers["run"]) != run.number:
        return BadArguments(f"{name} of run #{qualifiers['run']} is not kept. (runs lists the runs that are)")
    if name != text and (found := _search_run(run, name)):
        return BadArguments(
            f"{name} has no value at {text[len(name) :]} in {run_name(run)}. "
            f"(node_info -d lists the {len(found):,} that it has)"
        )
    if _node_making(run, name) or _node_named(run, name):
        if not run.finished:
            return BadArguments(f"{name} has no value yet in {run_name(run)}. (step or run first)")
        reason = "it was not computed" if run.watched else "the run was not watched"
        return BadArguments(f"{name} has no value in {run_name(run)}: {reason}.")
    names = run.tensor_names()
    near = did_you_mean(text, [*names, *run.variables])
    return BadArguments(f'No tensor "{text}" in {run_name(run)}.{near} (list_tensors -a shows all {len(names):,})')


def _parse_filter(debugger: Debugger, text: str) -> str:
    debugger.filter_named(text)
    return text


def tensor_names(debugger: Debugger) -> list[str]:
    return list(dict.fromkeys([*debugger.run.tensor_names(), *debugger.run.variables]))


def node_names(debugger: Debugger) -> list[str]:
    return [node.name for node in debugger.run.nodes()]


TensorSlice = Annotated[Selection, ArgumentKind("TENSOR[SLICE]", select, tensor_names)]
NodeName = Annotated[Node, ArgumentKind("NODE", lambda debugger, text: find_node(debugger.run, text), node_names)]
FilterName = Annotated[str, ArgumentKind("FILTER", _parse_filter, lambda debugger: debugger.filters)]
# These two take the rest of the line, so a name with spaces needs no quotes. They suit only a last argument.
LastTensorSlice = Annotated[Selection, ArgumentKind("TENSOR[SLICE]", select, tensor_names, rest=True)]
NodeOrStored = Annotated[
    Node | Tensor,
    ArgumentKind("NODE", lambda debugger, text: find_node_or_stored(debugger.run, text), node_names, rest=True),
]
