"""Records eager ops, and the functions that they call, into a Recorder's current run."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, cached_property, partial
from typing import Any
from weakref import ref

import tensorflow as tf
from tensorflow.python.eager import context, core
from tensorflow.python.framework import op_def_registry

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.eager.builder import RunBuilder, ViewReader
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.tensorflow import kernels, nodes, variables
from tfdbg_cli.runtimes.tensorflow.graph.graphs import Graphs
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.tensorflow_ops import op_kind_of
from tfdbg_cli.trace.values import Value, is_inexact

_LARGEST_LITERAL = 8  # elements of an integer tensor that is taken for a shape or a list of axes, not for data


READER = ViewReader(kernels.to_value)


class EagerOps:
    """Knows which Tensor of the run each eager tensor and each variable is."""

    def __init__(self, builder: RunBuilder, graphs: Graphs) -> None:
        self._builder, self._graphs = builder, graphs
        self.identities = Identities()
        self.updated: dict[str, Tensor] = {}  # the newest version of each variable that the run wrote
        self.spoiled: list[tuple[ref[Any], Tensor]] = []  # the run's non-finite tensors, and variables by handle
        self._substitutes: dict[int, tuple[Any, Any]] = {}  # what the user injected, by the id of what it replaces

    def renew(self) -> None:
        self.updated, self.spoiled = {}, []

    def current(self, native: Any) -> Any:
        """The tensor, or what the user put in its place."""
        entry = self._substitutes.get(id(native)) if self._substitutes else None
        return entry[1] if entry else native

    def tensor_of(self, native: Any, name: str = "input", role: Role | None = None) -> Tensor:
        known = self.identities.get(native)
        if isinstance(known, Tensor):
            return known
        dtype, shape = _dtype_name(native._datatype_enum()), native._shape_tuple()
        is_literal = not shape or (not is_inexact(dtype) and native._num_elements() <= _LARGEST_LITERAL)
        role = role or (Role.CONSTANT if is_literal and not known else Role.FEED)
        tensor = Tensor(self._builder.unique("constant" if role is Role.CONSTANT else name), dtype, shape, role)
        if role is Role.CONSTANT:
            tensor.held = kernels.to_value(native)
        else:
            tensor.write = partial(self._substitute, ref(native), tensor)
        self._store(tensor, native, native, known)
        return tensor

    def variable(self, handle: Any) -> tuple[Tensor, Any]:
        """The variable's newest version, and its value."""
        value = variables.read(handle, variables.dtype_of(handle))
        known = self.identities.get(handle)
        if isinstance(known, Tensor):
            return known, value
        name = self._graphs.name_of_variable(handle)
        tensor = Tensor(name, _dtype_name(value._datatype_enum()), value._shape_tuple(), Role.WEIGHT)
        tensor.write = partial(variables.assign, handle)
        self._store(tensor, value, handle, known)
        return tensor, value

    def made(self, native: Any, tensor: Tensor) -> None:
        """Note that an op gave the program this tensor, or wrote this version of the variable with this handle."""
        self.identities.set(native, tensor)
        if tensor.finite is False:
            self.spoiled.append((ref(native), tensor))
        if native.dtype is tf.resource:
            self.updated[tensor.name], tensor.write = tensor, partial(variables.assign, native)
        elif self._builder.reporting:
            tensor.write = partial(self._substitute, ref(native), tensor)

    def operands(self, op: str, natives: Sequence[Any]) -> tuple[list[Tensor], list[Any]]:
        """An op's inputs and their values, a variable standing for its handle."""
        if op in variables.OVERWRITERS:
            natives = natives[1:]
        pairs = [self.variable(each) if each.dtype is tf.resource else (self.tensor_of(each), each) for each in natives]
        return [tensor for tensor, _ in pairs], [value for _, value in pairs]

    def node(
        self, name: str, op: str, attrs: Any, values: Sequence[Any], stack: RawStack, forward: Node | None
    ) -> Node:
        scope = f"gradient_tape/{forward.name}/" if forward else context.context().scope_name
        kind = OpKind.RESHAPE if op in variables.OVERWRITERS else op_kind_of(op)
        node = self._builder.node(scope + name, op, kind, stack)
        node.attributes, node.forward = _Attributes(op, attrs or ()), forward
        if kind in (OpKind.REDUCE, OpKind.SOFTMAX):
            nodes.set_axes(node, kernels.to_value(values[1]) if len(values) > 1 else None)
        elif kind is OpKind.MATMUL or op in ("BiasAdd", "Select"):
            nodes.refine(node, node.attributes, [len(value._shape_tuple()) for value in values])
        return node

    def add(self, execution: Execution, attrs: Any, natives: Sequence[Any], values: list[Any], results: Any) -> None:
        """Record an op that has run. What the user injects meanwhile takes its place in `results`."""
        node, builder = execution.node, self._builder
        held, new_values = list(results or ()), list(results or ())
        outputs = [
            Tensor(f"{node.name}:{slot}", _dtype_name(each._datatype_enum()), each._shape_tuple())
            for slot, each in enumerate(held)
        ]
        if node.op == "ReadVariableOp":
            outputs[0].finite = execution.inputs[0].finite
        elif variables.writes_variable(node.op):
            for handle in (each for each in natives if each.dtype is tf.resource):
                held.append(handle)
                new_values.append(variables.read(handle, variables.dtype_of(handle)))
                outputs.append(self._next_version(handle, new_values[-1]))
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
            results[:] = [self._hand_over(each) for each in results]

    def add_failure(self, execution: Execution, values: Sequence[Any], error: Exception) -> None:
        shown = core._status_to_exception(error) if isinstance(error, core._NotOkStatusException) else error
        execution.error = describe_exception(shown)
        self._builder.add(execution, values, [])

    def _next_version(self, handle: Any, value: Any) -> Tensor:
        name, old = self._graphs.name_of_variable(handle), self.identities.get(handle)
        version = old.version + 1 if isinstance(old, Tensor) else 1
        return Tensor(name, _dtype_name(value._datatype_enum()), value._shape_tuple(), version=version)

    def _store(self, tensor: Tensor, value: Any, key: Any, link: Any) -> None:
        lineage = self._graphs.lineage
        if link is None and lineage and tensor.role is not Role.CONSTANT and not READER.finite(value):
            link = lineage.find(tensor.name, kernels.to_value(value))
        self._builder.stored(tensor, value, link)
        self.identities.set(key, tensor)

    def _substitute(self, original: Callable[[], Any], tensor: Tensor, value: Value) -> None:
        """Eager tensors cannot be changed, so later ops are handed another."""
        if (native := original()) is not None:
            substitute, key = kernels.to_native(value.copy()), id(native)
            self._substitutes[key] = ref(native, partial(self._substitutes.pop, key)), substitute
            self.identities.set(substitute, tensor)

    def _hand_over(self, native: Any) -> Any:
        """The program never sees an output that was replaced while we stood at its op."""
        substitute = self.current(native)
        if substitute is not native and isinstance(tensor := self.identities.get(native), Tensor):
            self.made(substitute, tensor)
        return substitute


def phase_for(inputs: Sequence[Tensor], stack: RawStack) -> Phase:
    """Of an op that runs after a gradient was taken, and outside any tape."""
    if any(tensor.producer and tensor.producer.node.phase is not Phase.FORWARD for tensor in inputs):
        return Phase.OPTIMIZER
    return nodes.phase_of([code.co_filename for code in stack[::2]])


class _Attributes(Mapping[str, Any]):
    """Made fit for display only if someone looks."""

    def __init__(self, op: str, attrs: kernels.Attrs) -> None:
        self._op, self._attrs = op, attrs

    @cached_property
    def _shown(self) -> dict[str, Any]:
        kinds = {each.name: each.type for each in op_def_registry.get(self._op).attr}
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
    return bool(op_def_registry.get(op).is_stateful)
