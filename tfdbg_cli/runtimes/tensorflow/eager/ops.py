"""Turns eager ops into the Executions and Tensors of a RunBuilder's open run."""

from collections.abc import Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any
from weakref import ref

import tensorflow as tf

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.eager.builder import RunBuilder, ViewReader
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.tensorflow import internals, kernels, nodes, variables
from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
from tfdbg_cli.runtimes.tensorflow.internals import (
    Attrs,
    EagerTensor,
    Handle,
    dtype_enum,
    shape_of,
    size_of,
)
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.ops.tensorflow import op_kind_of
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.values import Value, is_inexact

_LARGEST_LITERAL = 8  # an integer tensor with at most this many elements is taken to be a shape or axes, not data


READER = ViewReader(kernels.to_value)


class EagerOps:
    """Knows which Tensor of the open run each eager tensor and each variable is. It belongs to one thread."""

    def __init__(self, builder: RunBuilder, graphs: GraphTracer) -> None:
        self._builder, self._graphs = builder, graphs
        self.identities = Identities()
        self.updated: dict[str, Tensor] = {}  # the newest version of each variable that the run wrote
        # The run's non-finite tensors, each with its native. For a variable, the native is its handle.
        self.nonfinite: list[tuple[ref[EagerTensor], Tensor]] = []
        # What the user injected, by the id of the native that it replaces. The reference removes a dead native's entry.
        self._substitutes: dict[int, tuple[ref[EagerTensor], EagerTensor]] = {}

    def renew(self) -> None:
        """Forget the run that has ended."""
        self.updated, self.nonfinite = {}, []

    def current(self, native: EagerTensor) -> EagerTensor:
        """The tensor, or what the user put in its place."""
        entry = self._substitutes.get(id(native)) if self._substitutes else None
        return entry[1] if entry else native

    def tensor_of(self, native: EagerTensor, name: str = "input", role: Role | None = None) -> Tensor:
        """The Tensor for a native. One that this run has not seen is entered as a feed or a constant."""
        known = self.identities.get(native)
        if isinstance(known, Tensor):
            return known
        dtype, shape = _dtype_name(dtype_enum(native)), shape_of(native)
        is_literal = not shape or (not is_inexact(dtype) and size_of(native) <= _LARGEST_LITERAL)
        role = role or (Role.CONSTANT if is_literal and not known else Role.FEED)
        tensor = Tensor(self._builder.unique("constant" if role is Role.CONSTANT else name), dtype, shape, role)
        if role is Role.CONSTANT:
            tensor.cached_value = kernels.to_value(native)
        else:
            tensor.write = partial(self._substitute, ref(native), tensor)
        self._store(tensor, native, native, known)
        return tensor

    def variable(self, handle: Handle) -> tuple[Tensor, EagerTensor]:
        """The variable's newest version, and its value."""
        value = variables.read(handle, internals.variable_dtype(handle))
        known = self.identities.get(handle)
        if isinstance(known, Tensor):
            return known, value
        name = self._graphs.name_of_variable(handle)
        tensor = Tensor(name, _dtype_name(dtype_enum(value)), shape_of(value), Role.WEIGHT)
        tensor.write = partial(variables.assign, handle)
        self._store(tensor, value, handle, known)
        return tensor, value

    def made(self, native: EagerTensor, tensor: Tensor) -> None:
        """Note that an op made this tensor. For a new version of a variable, `native` is the variable's handle."""
        self.identities.set(native, tensor)
        if tensor.finite is False:
            self.nonfinite.append((ref(native), tensor))
        if native.dtype is tf.resource:
            self.updated[tensor.name], tensor.write = tensor, partial(variables.assign, native)
        elif self._builder.reporting:
            tensor.write = partial(self._substitute, ref(native), tensor)

    def operands(self, op: str, natives: Sequence[EagerTensor]) -> tuple[list[Tensor], list[EagerTensor]]:
        """An op's input Tensors and their natives. A handle is replaced by its variable's value."""
        if op in variables.OVERWRITERS:
            natives = natives[1:]
        pairs = [
            self.variable(native) if native.dtype is tf.resource else (self.tensor_of(native), native)
            for native in natives
        ]
        return [tensor for tensor, _ in pairs], [value for _, value in pairs]

    def node(
        self, name: str, op: str, attrs: Attrs, values: Sequence[EagerTensor], stack: RawStack, forward: Node | None
    ) -> Node:
        scope = f"{internals.TAPE_SCOPE}{forward.name}/" if forward else internals.eager_context().scope_name
        kind = OpKind.RESHAPE if op in variables.OVERWRITERS else op_kind_of(op)
        node = self._builder.node(scope + name, op, kind, stack)
        node.attributes, node.forward = _Attributes(op, attrs or ()), forward
        if kind in (OpKind.REDUCE, OpKind.SOFTMAX):
            nodes.set_axes(node, kernels.to_value(values[1]) if len(values) > 1 else None)
        elif kind is OpKind.MATMUL or op in ("BiasAdd", "Select"):
            nodes.refine(node, node.attributes, [len(shape_of(value)) for value in values])
        return node

    def add(
        self,
        execution: Execution,
        attrs: Attrs,
        natives: Sequence[EagerTensor],
        values: list[EagerTensor],
        results: list[EagerTensor] | None,
    ) -> None:
        """Add an op that has run. If the user injects into an output meanwhile, it is replaced in `results`."""
        node, builder = execution.node, self._builder
        held, new_values = list(results or ()), list(results or ())
        outputs = [
            Tensor(f"{node.name}:{slot}", _dtype_name(dtype_enum(native)), shape_of(native))
            for slot, native in enumerate(held)
        ]
        if node.op == "ReadVariableOp":
            outputs[0].finite = execution.inputs[0].finite
        elif variables.writes_variable(node.op):
            for handle in (native for native in natives if native.dtype is tf.resource):
                held.append(handle)
                new_values.append(variables.read(handle, internals.variable_dtype(handle)))
                outputs.append(self._next_version(handle, new_values[-1]))
        elif node.op == "ResourceGather" and not node.attributes.get("batch_dims"):
            execution.stand_in = lambda values: [values[0][values[1]]]
        elif not _is_stateful(node.op):
            execution.rerun = partial(kernels.compute, node.op, attrs, len(outputs))
        execution.outputs = outputs
        if builder.plan.stepping:
            for native, tensor in zip(held, outputs, strict=True):
                self.made(native, tensor)
        builder.add(execution, values, new_values)
        for native, tensor in zip(held, outputs, strict=True):
            self.made(native, tensor)
        if self._substitutes and results:
            results[:] = [self._hand_over(native) for native in results]

    def add_failure(self, execution: Execution, values: Sequence[EagerTensor], error: Exception) -> None:
        shown = internals.status_to_exception(error) if isinstance(error, internals.StatusError) else error
        execution.error = describe_exception(shown)
        self._builder.add(execution, values, [])

    def _next_version(self, handle: Handle, value: EagerTensor) -> Tensor:
        name, old = self._graphs.name_of_variable(handle), self.identities.get(handle)
        version = old.version + 1 if isinstance(old, Tensor) else 1
        return Tensor(name, _dtype_name(dtype_enum(value)), shape_of(value), version=version)

    def _store(self, tensor: Tensor, value: EagerTensor, key: EagerTensor, link: NonfiniteLink | None) -> None:
        lineage = self._graphs.lineage
        if link is None and lineage and tensor.role is not Role.CONSTANT and not READER.finite(value):
            link = lineage.find(tensor.name, kernels.to_value(value))
        self._builder.stored(tensor, value, link)
        self.identities.set(key, tensor)

    def _substitute(self, original: ref[EagerTensor], tensor: Tensor, value: Value) -> None:
        """Inject a value. An eager tensor cannot be changed, so later ops are given a substitute."""
        if (native := original()) is not None:
            substitute, key = kernels.to_native(value.copy()), id(native)
            self._substitutes[key] = ref(native, partial(self._substitutes.pop, key)), substitute
            self.identities.set(substitute, tensor)

    def _hand_over(self, native: EagerTensor) -> EagerTensor:
        """The output to give the program: its substitute, if the user injected while stopped at its op."""
        substitute = self.current(native)
        if substitute is not native and isinstance(tensor := self.identities.get(native), Tensor):
            self.made(substitute, tensor)
        return substitute


def phase_for(inputs: Sequence[Tensor], stack: RawStack) -> Phase:
    """The phase of an op that runs after a gradient was taken, and outside any tape."""
    if any(tensor.producer and tensor.producer.node.phase is not Phase.FORWARD for tensor in inputs):
        return Phase.OPTIMIZER
    return nodes.phase_of([code.co_filename for code in stack[::2]])


class _Attributes(Mapping[str, Any]):
    """An eager op's attributes. They are converted for display only when first read, since most never are."""

    def __init__(self, op: str, attrs: Attrs) -> None:
        self._op, self._attrs = op, attrs

    @cached_property
    def _shown(self) -> dict[str, Any]:
        kinds = {attribute.name: attribute.type for attribute in internals.op_definition(self._op).attr}
        pairs = zip(self._attrs[::2], self._attrs[1::2], strict=True)
        return {
            name: nodes.displayed(tf.as_dtype(value) if kinds.get(name) == "type" else value)
            for name, value in pairs
            if value is not None
        }

    def __getitem__(self, name: str) -> Any:
        return self._shown[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._shown)

    def __len__(self) -> int:
        return len(self._shown)


@cache
def _dtype_name(enum: int) -> str:
    return "string" if enum in kernels.OPAQUE_TYPES else str(tf.as_dtype(enum).name)


@cache
def _is_stateful(op: str) -> bool:
    return bool(internals.op_definition(op).is_stateful)
