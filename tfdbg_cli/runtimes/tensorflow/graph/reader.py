"""Reads a TensorFlow graph, and the functions that it calls, into a Program."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cache, partial

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import internals, kernels, nodes, variables
from tfdbg_cli.runtimes.tensorflow.graph import containers
from tfdbg_cli.runtimes.tensorflow.graph.ordering import NEXT_ITERATION, Loop, ordered
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Instruction, InstructionKind, Program
from tfdbg_cli.runtimes.tensorflow.internals import (
    AtomicFunction,
)
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.ops.tensorflow import op_kind_of
from tfdbg_cli.trace.values import Value

VARIABLE_OPS = ("VarHandleOp", "VariableV2", "Variable")
_COPIES = frozenset(
    {"Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "PlaceholderWithDefault", "LoopCond"}
    | {"RefIdentity", "Enter", "RefEnter", "Exit", "RefExit", *NEXT_ITERATION}
)
_KINDS = {
    **dict.fromkeys(("PartitionedCall", "StatefulPartitionedCall"), InstructionKind.CALL),
    **dict.fromkeys(("If", "StatelessIf", "Case", "StatelessCase"), InstructionKind.BRANCH),
    **dict.fromkeys(("While", "StatelessWhile"), InstructionKind.WHILE),
    **dict.fromkeys(("Switch", "RefSwitch"), InstructionKind.SWITCH),
    **dict.fromkeys(("Merge", "RefMerge"), InstructionKind.MERGE),
    **dict.fromkeys(("NoOp", "ControlTrigger"), InstructionKind.NO_OP),
    **dict.fromkeys(containers.OPS, InstructionKind.CONTAINER),
}
# TensorFlow marks these stateful only so that they are not optimised away.
_REPEATABLE = ("Assert", "CheckNumerics", "CheckNumericsV2", "Empty")


@dataclass
class _Scope:
    """How the ops and tensors of one graph, or one function's body, are named in the Program."""

    names: dict[str, str]  # our names for the graph's inputs and for variables' handles, by TensorFlow's names
    prefix: str = ""  # goes before our names for its nodes
    lowered: str = ""  # goes before the names of its kernels
    owner_prefix: str = ""  # TensorFlow's own prefix on the ops of a body, which we remove
    tappable: bool = True
    fed: frozenset[str] = frozenset()
    taken: dict[str, str] = field(default_factory=dict)  # the op that has each shortened name

    def of_op(self, op: tf.Operation) -> str:
        name: str = op.name
        short = name.removeprefix(self.owner_prefix)
        return self.prefix + (short if self.taken.setdefault(short, name) == name else name)

    def of(self, tensor: tf.Tensor) -> str:
        return self.names.get(tensor.name) or f"{self.of_op(tensor.op)}:{tensor.value_index}"


class GraphReader:
    """Reads one Program. It raises Unsupported for a graph that cannot be replayed faithfully."""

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
        outputs: Sequence[tf.Tensor],
        targets: Sequence[tf.Operation],
        inputs: Mapping[str, str],
        prefix: str = "",
        tappable: bool = True,
    ) -> Program:
        """`inputs` gives our name for each tensor that is fed."""
        block = self._block(outputs, targets, _Scope(dict(inputs), prefix, tappable=tappable, fed=frozenset(inputs)))
        self._note_reads(block.outputs)
        return Program(block, list(self._read), list(self._written), self._notices, self._has_references)

    def _block(
        self, outputs: Sequence[tf.Tensor], targets: Sequence[tf.Operation], scope: _Scope, state: Sequence[str] = ()
    ) -> Block:
        wanted = [tensor.op for tensor in outputs if tensor.name not in scope.names]
        instructions = [self._instruction(member, scope) for member in ordered([*wanted, *targets], set(scope.names))]
        block = Block(instructions, [scope.of(tensor) for tensor in outputs], state)
        block.plan_releases(self._variables)
        return block

    def _instruction(self, op: tf.Operation | Loop, scope: _Scope, in_frame: bool = False) -> Instruction:
        if isinstance(op, Loop):
            return self._frame(op, scope)
        name = scope.of_op(op)
        node = Node(name, op.type, inputs=[scope.of(tensor) for tensor in op.inputs], stack=nodes.GraphStack(op))
        instruction = Instruction(_KINDS.get(op.type, InstructionKind.PURE), node, op, lowered=scope.lowered + op.name)
        instruction.tappable = scope.tappable and not in_frame and op.graph.is_fetchable(op)
        handles = [tensor for tensor in op.inputs if scope.of(tensor) in self._variables]
        instruction.control_inputs = [
            f"^{scope.of_op(source)}" for source in op.control_inputs if source.type != "Placeholder"
        ]
        instruction.control_inputs += [
            f"^{scope.of_op(handle.op)}:{handle.value_index}" for handle in handles if handle.op.inputs
        ]
        if op.type == "ControlTrigger":  # it runs even if its control inputs are dead
            instruction.control_inputs = []
        if op.type != "Const":
            instruction.attributes = kernels.attributes_of(op)
            node.attributes = {key: nodes.displayed(value) for key, value in sorted(instruction.attributes.items())}
        node.kind = op_kind_of(op.type)
        nodes.refine(node, instruction.attributes, [tensor.shape.rank for tensor in op.inputs])
        if instruction.tappable and self._taps_inside and (loop := _dataset_loop(op)):
            return self._read_dataset_loop(instruction, scope, loop)
        written = self._classify(instruction, scope, handles)
        passed = [tensor for tensor in op.outputs if scope.of(tensor) in self._variables]
        own = [tensor for tensor in op.outputs if tensor.name not in scope.names or tensor.name in scope.fed]
        node.outputs = [
            f"{name}:{tensor.value_index}" for tensor in own if tensor.name not in self._variables
        ] + written
        instruction.control_outputs = [f"^{name}", *(f"^{name}:{tensor.value_index}" for tensor in passed)]
        if instruction.kind is not InstructionKind.NO_OP and not instruction.bodies:
            self._note_reads(node.inputs)
        self._written.update(dict.fromkeys(written))
        if written and (scope.prefix or not instruction.tappable):  # the write may not happen, leaving the old value
            self._read.update(dict.fromkeys(written))
        if node.kind in (OpKind.REDUCE, OpKind.SOFTMAX):
            nodes.set_axes(node, tf.get_static_value(op.inputs[1]) if len(op.inputs) > 1 else None)
        return instruction

    def _note_reads(self, names: Sequence[str]) -> None:
        self._read.update((name, None) for name in names if name in self._variables and name not in self._written)

    def _classify(self, instruction: Instruction, scope: _Scope, handles: Sequence[tf.Tensor]) -> list[str]:
        """Decide how the instruction is run, and return the variables that it writes."""
        op = instruction.op
        if op.type in VARIABLE_OPS:
            if scope.prefix:
                raise Unsupported(f"{instruction.node.name} makes a variable inside a function.")
            self._variables.add(op.outputs[0].name)
            self._has_references |= op.type != "VarHandleOp"
            instruction.kind = InstructionKind.NO_OP
        elif instruction.kind in (InstructionKind.CALL, InstructionKind.BRANCH, InstructionKind.WHILE):
            self._read_bodies(instruction, scope)
        elif handles and (op.type in _COPIES or instruction.kind is InstructionKind.SWITCH) and _passes_handle(op):
            if len(handles) < len(op.inputs) and instruction.kind is not InstructionKind.SWITCH:
                raise Unsupported(f"{instruction.node.name} copies both variables' handles and other tensors.")
            for output, handle in zip(op.outputs, [*handles] * len(op.outputs), strict=False):
                scope.names[output.name] = scope.of(handle)
            if instruction.kind is InstructionKind.SWITCH:
                instruction.node.inputs = instruction.node.inputs[1:]
            else:
                instruction.kind, instruction.node.inputs = InstructionKind.NO_OP, []
        elif handles and (
            variables.uses_variable(op.type)
            or any(internals.is_reference(dtype) for dtype in internals.input_types(op))
        ):
            return self._on_variables(instruction, scope)
        elif op.type == "Const":
            instruction.compute = partial(_constant, cache(lambda: tf.make_ndarray(op.get_attr("value"))))
        elif op.type in _COPIES:
            instruction.compute = list
        elif instruction.kind is InstructionKind.PURE and (
            _is_effect(op) or (op.type == "Placeholder" and scope.lowered)
        ):
            return self._effect(instruction, [scope.of(handle) for handle in handles if handle.dtype == tf.resource])
        else:
            instruction.compute = partial(
                kernels.compute, op.type, kernels.flat(instruction.attributes), len(op.outputs)
            )
        return []

    def _on_variables(self, instruction: Instruction, scope: _Scope) -> list[str]:
        op, node = instruction.op, instruction.node
        if op.type in ("IsVariableInitialized", "VarIsInitializedOp"):
            node.inputs = []
            return self._effect(instruction, [])
        slots = [
            slot
            for slot, dtype in enumerate(internals.input_types(op))
            if dtype == tf.resource or internals.is_reference(dtype)
        ]
        equivalent = op.type if variables.uses_variable(op.type) else variables.resource_equivalent(op.type)
        references = [tensor for tensor in op.outputs if internals.is_reference(tensor.dtype)]
        scope.names.update((tensor.name, node.inputs[0]) for tensor in references)
        instruction.compute = variables.as_function(
            equivalent, instruction.attributes, slots, len(op.outputs) - len(references)
        )
        written = [node.inputs[slot] for slot in slots] if variables.writes_variable(equivalent) else []
        if op.type in variables.OVERWRITERS:
            node.inputs, node.kind = node.inputs[1:], OpKind.RESHAPE
        return written

    def _effect(self, instruction: Instruction, changed: list[str]) -> list[str]:
        node = instruction.node
        instruction.kind = InstructionKind.EFFECT
        if node.kind is not OpKind.RANDOM:
            node.kind = OpKind.STATEFUL
        if changed:
            self._notices.append(f"{node.name} ({node.op}) may change variables, and is not seen inside.")
        if instruction.op.outputs and not instruction.tappable:
            if node.kind is not OpKind.RANDOM:
                raise Unsupported(
                    f"{node.name} ({node.op}) must run only once, and TensorFlow does not give out its values from "
                    "inside a session's loop or branch, or from a compiled function."
                )
            self._notices.append(f"{node.name} is drawn afresh in the replay: the program's own draw is out of reach.")
        return list(dict.fromkeys(changed))

    def _read_bodies(self, instruction: Instruction, scope: _Scope) -> None:
        op, node = instruction.op, instruction.node
        if instruction.kind is InstructionKind.WHILE:
            self._read_loop(instruction, scope)
            return
        attributes = instruction.attributes
        if instruction.kind is InstructionKind.CALL:
            functions, arguments = {"": attributes["f"]}, node.inputs
        elif "branches" in attributes:
            functions = {f"branch{number}": function for number, function in enumerate(attributes["branches"])}
            arguments = node.inputs[1:]
        else:
            functions = {"then": attributes["then_branch"], "else": attributes["else_branch"]}
            arguments = node.inputs[1:]
        instruction.bodies = [
            self._body(instruction, scope, label, function, arguments) for label, function in functions.items()
        ]
        for output, *sources in zip(op.outputs, *(body.outputs for body in instruction.bodies), strict=False):
            if not self._variables.isdisjoint(sources):
                if len(set(sources)) > 1:
                    raise Unsupported(f"{node.name} chooses between variables.")
                scope.names[output.name] = sources[0]
        for body in instruction.bodies:
            body.outputs = [name for name in body.outputs[: len(op.outputs)] if name not in self._variables]
        node.inputs = [name for name in node.inputs if name not in self._variables]

    def _read_loop(self, instruction: Instruction, scope: _Scope) -> None:
        op, node = instruction.op, instruction.node
        graph = internals.function_in(op.graph, instruction.attributes["body"]).graph
        # A loop variable that the body returns unchanged keeps the name that it has outside the loop.
        carried = [
            slot
            for slot, name in enumerate(node.inputs)
            if name not in self._variables and graph.outputs[slot] is not graph.inputs[slot]
        ]
        condition, body = instruction.bodies = [
            self._body(instruction, scope, label, instruction.attributes[label], node.inputs, carried)
            for label in ("cond", "body")
        ]
        body.outputs = [body.outputs[slot] for slot in carried]
        condition.outputs = condition.outputs[:1]
        others = [slot for slot in range(len(node.inputs)) if slot not in carried]
        scope.names.update((op.outputs[slot].name, node.inputs[slot]) for slot in others)
        invariants = [node.inputs[slot] for slot in others if node.inputs[slot] not in self._variables]
        node.inputs = [node.inputs[slot] for slot in carried] + invariants

    def _read_dataset_loop(self, instruction: Instruction, scope: _Scope, loop: tf.Operation) -> Instruction:
        """Read one op of a `for` loop over a dataset.

        The ScanDataset op holds the loop's body. The ops after it only drive it, and return its last state.
        """
        op, node, count = instruction.op, instruction.node, len(loop.get_attr("Tstate"))
        instruction.control_outputs, results = (
            [f"^{node.name}"],
            [f"{scope.of_op(loop)}:{slot}" for slot in range(count)],
        )
        if op is not loop:
            instruction.kind, node.inputs = InstructionKind.NO_OP, []
            if op.type == "ReduceDataset":
                scope.names.update(zip((tensor.name for tensor in op.outputs), results, strict=True))
            return instruction
        state, captured = node.inputs[1 : 1 + count], node.inputs[1 + count :]
        parts = len(internals.function_in(op.graph, instruction.attributes["f"]).graph.inputs) - count - len(captured)
        body = self._body(
            instruction, scope, "body", instruction.attributes["f"], [*state, *[None] * parts, *captured], range(count)
        )
        body.outputs = body.outputs[:count]
        instruction.kind, instruction.bodies, node.kind, node.outputs = (
            InstructionKind.DATASET_LOOP,
            [body],
            OpKind.CONTROL,
            results,
        )
        node.inputs = [name for name in (*state, *captured) if name not in self._variables]
        return instruction

    def _body(
        self,
        instruction: Instruction,
        scope: _Scope,
        label: str,
        name: str,
        arguments: Sequence[str | None],
        carried: Sequence[int] = (),
    ) -> Block:
        """Read a function that the instruction calls. An argument of None is supplied by the op, so it is tapped."""
        function = internals.function_in(instruction.op.graph, name)
        graph, folder = function.graph, f"{label}/" if label else ""
        tappable = scope.tappable and self._taps_inside and not internals.is_compiled(function)
        owner_prefix = f"{instruction.op.name}/" if label else ""
        inner = _Scope(
            {}, f"{instruction.node.name}/{folder}", f"{instruction.lowered}/{folder}", owner_prefix, tappable
        )
        for slot, (tensor, argument) in enumerate(zip(graph.inputs, arguments, strict=True)):
            if argument is not None:
                inner.names[tensor.name] = inner.of(tensor) if slot in carried else argument
        state = [inner.of(graph.inputs[slot]) for slot in carried]
        outputs, targets = ends_of(function)
        given = [tensor.op for tensor in graph.inputs if tensor.name not in inner.names]
        return self._block(outputs, [*given, *targets], inner, state)

    def _frame(self, loop: Loop, scope: _Scope) -> Instruction:
        instructions = [self._instruction(member, scope, in_frame=True) for member in loop.members]
        made = {name for instruction in instructions for name in instruction.node.outputs}
        inputs = dict.fromkeys(
            name for instruction in instructions for name in instruction.node.inputs if name not in made
        )
        exits = [
            name
            for instruction in instructions
            if instruction.node.op.endswith("Exit")
            for name in instruction.node.outputs
        ]
        carried = [
            name
            for instruction in instructions
            if instruction.node.op in NEXT_ITERATION
            for name in instruction.node.outputs
        ]
        body = Block(instructions, [*exits, *carried])
        body.plan_releases(self._variables)
        return Instruction(
            InstructionKind.FRAME, Node(loop.name, "Frame", inputs=list(inputs), outputs=exits), None, bodies=[body]
        )


def ends_of(function: AtomicFunction) -> tuple[list[tf.Tensor], list[tf.Operation]]:
    """A function's outputs, and the ops that it runs for their effects.

    They come from its definition, since a gradient may have added outputs to its graph after it was defined.
    """
    definition, graph = function.cached_definition, function.graph
    targets = [graph.get_operation_by_name(name) for name in definition.control_ret.values()]
    return graph.outputs[: len(definition.signature.output_arg)], targets


def _dataset_loop(op: tf.Operation) -> tf.Operation | None:
    """The scan that AutoGraph made of a `for` loop over a dataset, if the op is that scan or follows from it."""
    while op.type in ("ReduceDataset", "TakeWhileDataset"):
        op = op.inputs[0].op
    return op if op.type == "ScanDataset" and not op.get_attr("use_default_device") else None


def _constant(value: Callable[[], Value], inputs: Sequence[Value]) -> list[Value]:
    return [value()]


def _passes_handle(op: tf.Operation) -> bool:
    return any(output.dtype == tf.resource or internals.is_reference(output.dtype) for output in op.outputs)


def _is_effect(op: tf.Operation) -> bool:
    if op.type in _REPEATABLE:
        return False
    calls_out = op.op_def is None or any(attribute.type.endswith(("func", "func)")) for attribute in op.op_def.attr)
    reads_resource = any(tensor.dtype == tf.resource for tensor in op.inputs)
    return bool(internals.is_stateful(op) or calls_out or reads_resource or "Dataset" in op.type or "PyFunc" in op.type)
