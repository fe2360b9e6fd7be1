"""Finds the phase of each op in a graph, and the forward op that each gradient op differentiates."""

import math
import re
from collections.abc import Sequence

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.internals import (
    TAPE_SCOPE,
    creation_index,
)
from tfdbg_cli.runtimes.tensorflow.nodes import GraphStack, phase_of
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.source import Frame

_GRADIENT_NAME = re.compile(r"gradients(?:_\d+)?/(.+?)_grad(?:_\d+)?/")


def has_gradient_name(node: Node) -> bool:
    """Whether the node is named as a tape or `tf.gradients` names the ops that it makes."""
    return TAPE_SCOPE in node.name or "_grad/" in node.name


def assign_phases(pairs: Sequence[tuple[Node, tf.Operation]]) -> None:
    """Set `phase` and `forward` on each node. The nodes come in running order, each with its op."""
    by_op = {op: node for node, op in pairs}
    phases: dict[str, Phase] = {}  # by tensor name
    for node, _ in pairs:
        frames = node.stack.frames() if node.stack else ()
        node.phase = phase_of([frame.file for frame in frames])
        if has_gradient_name(node):  # an imported graph has no stacks
            node.phase = Phase.BACKWARD
    backward = [(node, op) for node, op in pairs if node.phase is Phase.BACKWARD]
    guesses = _guess_forwards(backward)
    by_name = {op.name: op for node, op in pairs if node.phase is Phase.FORWARD}
    for node, op in backward:
        named = _GRADIENT_NAME.search(op.name)
        if (forward := internals.forward_op(op) or (named and by_name.get(named[1])) or guesses.get(op)) is not None:
            node.forward = by_op.get(forward) or Node(forward.name, forward.type, stack=GraphStack(forward))
    for node, _ in pairs:
        if node.phase is Phase.FORWARD and any(phases.get(name) for name in node.inputs):
            node.phase = Phase.OPTIMIZER
        if node.phase is not Phase.FORWARD:
            phases.update((name, node.phase) for name in node.outputs if name.startswith(node.name))
    _restore_penalties(pairs)


def _restore_penalties(pairs: Sequence[tuple[Node, tf.Operation]]) -> None:
    """An op that reads a gradient, but is itself differentiated, is part of the loss, as in a gradient penalty."""
    for node, _ in pairs:
        if node.forward and node.forward.phase is Phase.OPTIMIZER:
            node.forward.phase = Phase.FORWARD


def _guess_forwards(backward: Sequence[tuple[Node, tf.Operation]]) -> dict[tf.Operation, tf.Operation]:
    """Guess the forward ops of a function that was traced before our hooks could mark them.

    A tape visits the forward ops from last to first, and names each one's gradient ops after its scope. So the best
    guess has that scope, is older than the previous guess, and shares a tensor with the gradient ops.
    """
    guesses: dict[tf.Operation, tf.Operation] = {}
    candidates: dict[tf.Operation, dict[str | None, list[tf.Operation]]] = {}
    latest = math.inf
    for function, group in _gradient_calls(backward):
        graph, path = group[0].graph, group[0].name.rpartition(TAPE_SCOPE)[2]
        if graph not in candidates:
            candidates[graph] = {}
            for op in graph.get_operations():
                candidates[graph].setdefault(internals.gradient_function_name(op), []).append(op)
        read = {tensor.name for op in group for tensor in op.inputs}
        ranked = [
            (
                path.startswith(op.name.rpartition("/")[0]),
                creation_index(op) < latest,
                any(tensor.name in read for tensor in (*op.inputs, *op.outputs)),
                creation_index(op),
                op,
            )
            for op in candidates[graph].get(function, ())
            if creation_index(op) < creation_index(group[0]) and TAPE_SCOPE not in op.name
        ]
        if ranked:
            *_, latest, forward = max(ranked)
            guesses.update(dict.fromkeys(group, forward))
    return guesses


def _gradient_calls(backward: Sequence[tuple[Node, tf.Operation]]) -> list[tuple[str, list[tf.Operation]]]:
    """Each call of a gradient function: its name, and the ops that it made.

    Stacks do not tell one call from the next, so a new call is assumed when a line of the function runs again.
    """
    calls: list[tuple[str, list[tf.Operation]]] = []
    places: set[tuple[Frame, ...]] = set()
    for node, op in backward:
        frames = node.stack.frames() if node.stack else ()
        depths = [depth for depth, frame in enumerate(frames[:-1]) if frame.function == internals.GRADIENT_DISPATCHER]
        if depths and internals.forward_op(op) is None and op.type != "Const":
            place = tuple(frames[depths[-1] + 1 :])
            scope = op.name.rpartition("/")[0]
            if (
                not calls
                or calls[-1][0] != place[0].function
                or place in places
                or not _shares_scope(calls[-1][1], scope)
            ):
                calls.append((place[0].function, []))
                places = set()
            calls[-1][1].append(op)
            places.add(place)
    return calls


def _shares_scope(group: Sequence[tf.Operation], scope: str) -> bool:
    first = group[0].name.rpartition("/")[0]
    return bool(first.startswith(scope) or scope.startswith(first))
