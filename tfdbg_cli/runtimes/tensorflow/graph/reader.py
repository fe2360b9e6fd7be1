"""Reads a TensorFlow graph, and the functions that it calls, into a Program."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial
from typing import Any

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import kernels, nodes, variables
from tfdbg_cli.runtimes.tensorflow.graph import containers
from tfdbg_cli.runtimes.tensorflow.graph.ordering import NEXT_ITERATION, Loop, ordered
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Kind, Program, Step
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.tensorflow_ops import op_kind_of
from tfdbg_cli.trace.values import Value

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_COPIES = frozenset(
    {"Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "PlaceholderWithDefault", "LoopCond"}
    | {"RefIdentity", "Enter", "RefEnter", "Exit", "RefExit", *NEXT_ITERATION}
)
_KINDS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), Kind.CALL),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), Kind.BRANCH),
    **dict.fromkeys(("While", "StatelessWhile"), Kind.WHILE),
    **dict.fromkeys(("Switch", "RefSwitch"), Kind.SWITCH),
    **dict.fromkeys(("Merge", "RefMerge"), Kind.MERGE),
    **dict.fromkeys(("NoOp", "ControlTrigger"), Kind.TOKEN),
    **dict.fromkeys(containers.OPS, Kind.CONTAINER),
}
# TensorFlow marks these stateful only so that they are not optimised away.
_REPEATABLE = ("Assert", "CheckNumerics", "CheckNumericsV2", "Empty")


@dataclass
class _Scope:
    """One graph's place in the program."""

    names: dict[str, str]  # of its tensors that have another name there: inputs, and variables' handles
    prefix: str = ""
    lowered: str = ""
    holder: str = ""  # what TensorFlow starts the names of a body's ops with
    tappable: bool = True
    fed: frozenset[str] = frozenset()
    taken: dict[str, str] = field(default_factory=dict)

    def of_op(self, op: Any) -> str:
        name: str = op.name
        short = name.removeprefix(self.holder)
        return self.prefix + (short if self.taken.setdefault(short, name) == name else name)

    def of(self, tensor: Any) -> str:
        return self.names.get(tensor.name) or f"{self.of_op(tensor.op)}:{tensor.value_index}"


class Reader:
    def __init__(self, handles: Iterable[str], *, taps_inside: bool) -> None:
        """`handles` names the variables that are passed in. `taps_inside` says whether bodies can be tapped."""
        self._variables = set(handles)
        self._taps_inside = taps_inside
        self._read: dict[str, None] = {}
        self._written: dict[str, None] = {}
        self._notices: list[str] = []
        self._has_references = False

    def read(
        self,
        outputs: Sequence[Any],
        targets: Sequence[Any],
        inputs: Mapping[str, str],
        prefix: str = "",
        tappable: bool = True,
    ) -> Program:
        """`inputs` gives our name for each tensor that is fed."""
        block = self._block(outputs, targets, _Scope(dict(inputs), prefix, tappable=tappable, fed=frozenset(inputs)))
        self._note_reads(block.outputs)
        return Program(block, list(self._read), list(self._written), self._notices, self._has_references)

    def _block(self, outputs: Sequence[Any], targets: Sequence[Any], scope: _Scope, state: Sequence[str] = ()) -> Block:
        wanted = [tensor.op for tensor in outputs if tensor.name not in scope.names]
        steps = [self._step(each, scope) for each in ordered([*wanted, *targets], set(scope.names))]
        block = Block(steps, [scope.of(tensor) for tensor in outputs], state)
        block.plan_releases(self._variables)
        return block

    def _step(self, op: Any, scope: _Scope, in_frame: bool = False) -> Step:
        if isinstance(op, Loop):
            return self._frame(op, scope)
        name = scope.of_op(op)
        node = Node(name, op.type, inputs=[scope.of(each) for each in op.inputs], stack=nodes.GraphStack(op))
        step = Step(_KINDS.get(op.type, Kind.PURE), node, op, lowered=scope.lowered + op.name)
        step.tappable = scope.tappable and not in_frame and op.graph.is_fetchable(op)
        handles = [each for each in op.inputs if scope.of(each) in self._variables]
        step.gates = [f"^{scope.of_op(each)}" for each in op.control_inputs if each.type != "Placeholder"]
        step.gates += [f"^{scope.of_op(each.op)}:{each.value_index}" for each in handles if each.op.inputs]
        if op.type == "ControlTrigger":  # it waits for them, dead or alive
            step.gates = []
        if op.type != "Const":
            step.attributes = kernels.attributes_of(op)
            node.attributes = {key: nodes.displayed(value) for key, value in sorted(step.attributes.items())}
        node.kind = op_kind_of(op.type)
        nodes.refine(node, step.attributes, [each.shape.rank for each in op.inputs])
        if step.tappable and self._taps_inside and (loop := _dataset_loop(op)):
            return self._read_dataset_loop(step, scope, loop)
        written = self._classify(step, scope, handles)
        passed = [each for each in op.outputs if scope.of(each) in self._variables]
        own = [each for each in op.outputs if each.name not in scope.names or each.name in scope.fed]
        node.outputs = [f"{name}:{each.value_index}" for each in own if each.name not in self._variables] + written
        step.tokens = [f"^{name}", *(f"^{name}:{each.value_index}" for each in passed)]
        if step.kind is not Kind.TOKEN and not step.bodies:
            self._note_reads(node.inputs)
        self._written.update(dict.fromkeys(written))
        if written and (scope.prefix or not step.tappable):  # the write may not happen, leaving the old value
            self._read.update(dict.fromkeys(written))
        if node.kind in (OpKind.REDUCE, OpKind.SOFTMAX):
            nodes.set_axes(node, tf.get_static_value(op.inputs[1]) if len(op.inputs) > 1 else None)
        return step

    def _note_reads(self, names: Sequence[str]) -> None:
        self._read.update((name, None) for name in names if name in self._variables and name not in self._written)

    def _classify(self, step: Step, scope: _Scope, handles: Sequence[Any]) -> list[str]:
        """Settle how the step runs, and return the variables that it writes."""
        op = step.op
        if op.type in VARIABLE_OPS:
            if scope.prefix:
                raise Unsupported(f"{step.node.name} makes a variable inside a function.")
            self._variables.add(op.outputs[0].name)
            self._has_references |= op.type != "VarHandleOp"
            step.kind = Kind.TOKEN
        elif step.kind in (Kind.CALL, Kind.BRANCH, Kind.WHILE):
            self._read_bodies(step, scope)
        elif handles and (op.type in _COPIES or step.kind is Kind.SWITCH) and _passes_handle(op):
            if len(handles) < len(op.inputs) and step.kind is not Kind.SWITCH:
                raise Unsupported(f"{step.node.name} copies both variables' handles and other tensors.")
            for output, handle in zip(op.outputs, [*handles] * len(op.outputs), strict=False):
                scope.names[output.name] = scope.of(handle)
            if step.kind is Kind.SWITCH:
                step.node.inputs = step.node.inputs[1:]
            else:
                step.kind, step.node.inputs = Kind.TOKEN, []
        elif handles and (variables.uses_variable(op.type) or any(dtype._is_ref_dtype for dtype in op._input_types)):
            return self._on_variables(step, scope)
        elif op.type == "Const":
            step.compute = partial(_constant, cache(lambda: tf.make_ndarray(op.get_attr("value"))))
        elif op.type in _COPIES:
            step.compute = list
        elif step.kind is Kind.PURE and (_is_effect(op) or (op.type == "Placeholder" and scope.lowered)):
            return self._effect(step, [scope.of(each) for each in handles if each.dtype == tf.resource])
        else:
            step.compute = partial(kernels.compute, op.type, kernels.flat(step.attributes), len(op.outputs))
        return []

    def _on_variables(self, step: Step, scope: _Scope) -> list[str]:
        op, node = step.op, step.node
        if op.type in ("IsVariableInitialized", "VarIsInitializedOp"):
            node.inputs = []
            return self._effect(step, [])
        slots = [slot for slot, dtype in enumerate(op._input_types) if dtype == tf.resource or dtype._is_ref_dtype]
        twin = op.type if variables.uses_variable(op.type) else variables.resource_twin(op.type)
        references = [each for each in op.outputs if each.dtype._is_ref_dtype]
        scope.names.update((each.name, node.inputs[0]) for each in references)
        step.compute = variables.as_function(twin, step.attributes, slots, len(op.outputs) - len(references))
        written = [node.inputs[slot] for slot in slots] if variables.writes_variable(twin) else []
        if op.type in variables.OVERWRITERS:
            node.inputs, node.kind = node.inputs[1:], OpKind.RESHAPE
        return written

    def _effect(self, step: Step, changed: list[str]) -> list[str]:
        node = step.node
        step.kind = Kind.EFFECT
        if node.kind is not OpKind.RANDOM:
            node.kind = OpKind.STATEFUL
        if changed:
            self._notices.append(f"{node.name} ({node.op}) may change variables, and is not seen inside.")
        if step.op.outputs and not step.tappable:
            if node.kind is not OpKind.RANDOM:
                raise Unsupported(
                    f"{node.name} ({node.op}) must run only once, and TensorFlow does not give out its values from "
                    "inside a session's loop or branch, or from a compiled function."
                )
            self._notices.append(f"{node.name} is drawn afresh in the replay: the program's own draw is out of reach.")
        return list(dict.fromkeys(changed))

    def _read_bodies(self, step: Step, scope: _Scope) -> None:
        op, node = step.op, step.node
        if step.kind is Kind.WHILE:
            self._read_loop(step, scope)
            return
        attributes = step.attributes
        if step.kind is Kind.CALL:
            functions, arguments = {"": attributes["f"]}, node.inputs
        elif "branches" in attributes:
            functions = {f"branch{number}": each for number, each in enumerate(attributes["branches"])}
            arguments = node.inputs[1:]
        else:
            functions = {"then": attributes["then_branch"], "else": attributes["else_branch"]}
            arguments = node.inputs[1:]
        step.bodies = [self._body(step, scope, label, function, arguments) for label, function in functions.items()]
        for output, *sources in zip(op.outputs, *(body.outputs for body in step.bodies), strict=False):
            if not self._variables.isdisjoint(sources):
                if len(set(sources)) > 1:
                    raise Unsupported(f"{node.name} chooses between variables.")
                scope.names[output.name] = sources[0]
        for body in step.bodies:
            body.outputs = [name for name in body.outputs[: len(op.outputs)] if name not in self._variables]
        node.inputs = [name for name in node.inputs if name not in self._variables]

    def _read_loop(self, step: Step, scope: _Scope) -> None:
        op, node = step.op, step.node
        graph = op.graph._get_function(step.attributes["body"]).graph
        # What the body hands on untouched keeps its outer name.
        carried = [
            slot
            for slot, name in enumerate(node.inputs)
            if name not in self._variables and graph.outputs[slot] is not graph.inputs[slot]
        ]
        condition, body = step.bodies = [
            self._body(step, scope, label, step.attributes[label], node.inputs, carried) for label in ("cond", "body")
        ]
        body.outputs = [body.outputs[slot] for slot in carried]
        condition.outputs = condition.outputs[:1]
        others = [slot for slot in range(len(node.inputs)) if slot not in carried]
        scope.names.update((op.outputs[slot].name, node.inputs[slot]) for slot in others)
        invariants = [node.inputs[slot] for slot in others if node.inputs[slot] not in self._variables]
        node.inputs = [node.inputs[slot] for slot in carried] + invariants

    def _read_dataset_loop(self, step: Step, scope: _Scope, loop: Any) -> Step:
        """The scan holds the body. The ops after it only pull on it, and hand on its last state."""
        op, node, count = step.op, step.node, len(loop.get_attr("Tstate"))
        step.tokens, results = [f"^{node.name}"], [f"{scope.of_op(loop)}:{slot}" for slot in range(count)]
        if op is not loop:
            step.kind, node.inputs = Kind.TOKEN, []
            if op.type == "ReduceDataset":
                scope.names.update(zip((each.name for each in op.outputs), results, strict=True))
            return step
        state, captured = node.inputs[1 : 1 + count], node.inputs[1 + count :]
        parts = len(op.graph._get_function(step.attributes["f"]).graph.inputs) - count - len(captured)
        body = self._body(step, scope, "body", step.attributes["f"], [*state, *[None] * parts, *captured], range(count))
        body.outputs = body.outputs[:count]
        step.kind, step.bodies, node.kind, node.outputs = Kind.EACH, [body], OpKind.CONTROL, results
        node.inputs = [name for name in (*state, *captured) if name not in self._variables]
        return step

    def _body(
        self,
        step: Step,
        scope: _Scope,
        label: str,
        name: str,
        arguments: Sequence[str | None],
        carried: Sequence[int] = (),
    ) -> Block:
        """An argument of None is given by the op that calls the body, and has to be tapped."""
        function = step.op.graph._get_function(name)
        graph, folder = function.graph, f"{label}/" if label else ""
        tappable = scope.tappable and self._taps_inside and not is_compiled(function)
        holder = f"{step.op.name}/" if label else ""
        inner = _Scope({}, f"{step.node.name}/{folder}", f"{step.lowered}/{folder}", holder, tappable)
        for slot, (tensor, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
            if argument is not None:
                inner.names[tensor.name] = inner.of(tensor) if slot in carried else argument
        state = [inner.of(graph.inputs[slot]) for slot in carried]
        outputs, targets = ends_of(function)
        given = [tensor.op for tensor in graph.inputs if tensor.name not in inner.names]
        return self._block(outputs, [*given, *targets], inner, state)

    def _frame(self, loop: Loop, scope: _Scope) -> Step:
        steps = [self._step(each, scope, in_frame=True) for each in loop.members]
        made = {name for step in steps for name in step.node.outputs}
        inputs = dict.fromkeys(name for step in steps for name in step.node.inputs if name not in made)
        exits = [name for step in steps if step.node.op.endswith("Exit") for name in step.node.outputs]
        carried = [name for step in steps if step.node.op in NEXT_ITERATION for name in step.node.outputs]
        body = Block(steps, [*exits, *carried])
        body.plan_releases(self._variables)
        return Step(Kind.FRAME, Node(loop.name, "Frame", inputs=list(inputs), outputs=exits), None, bodies=[body])


def ends_of(function: Any) -> tuple[list[Any], list[Any]]:
    """A function's outputs, and the ops that it runs for their effects. Its graph may have grown since."""
    definition, graph = function.cached_definition, function.graph
    targets = [graph.get_operation_by_name(name) for name in definition.control_ret.values()]
    return graph.outputs[: len(definition.signature.output_arg)], targets


def is_compiled(function: Any) -> bool:
    attributes = function.cached_definition.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def _dataset_loop(op: Any) -> Any:
    """The scan that AutoGraph made of a `for` loop over a dataset, if the op is that scan or follows from it."""
    while op.type in ("ReduceDataset", "TakeWhileDataset"):
        op = op.inputs[0].op
    return op if op.type == "ScanDataset" and not op.get_attr("use_default_device") else None


def _constant(value: Any, inputs: Sequence[Value]) -> list[Value]:
    return [value()]


def _passes_handle(op: Any) -> bool:
    return any(output.dtype == tf.resource or output.dtype._is_ref_dtype for output in op.outputs)


def _is_effect(op: Any) -> bool:
    if op.type in _REPEATABLE:
        return False
    calls_out = op.op_def is None or any(attribute.type.endswith(("func", "func)")) for attribute in op.op_def.attr)
    reads_resource = any(each.dtype == tf.resource for each in op.inputs)
    return bool(op._is_stateful or calls_out or reads_resource or "Dataset" in op.type or "PyFunc" in op.type)
