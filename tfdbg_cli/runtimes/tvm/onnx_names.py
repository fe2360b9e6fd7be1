"""Gives kernels the names of the ONNX nodes that they came from.

TVM's importer and compiler keep no names, and anything added to carry them would change the program. So we keep the
graph as it was imported, and find each kernel in it by the kernel's inputs, ops, weights and shape.
"""

from __future__ import annotations

import warnings
from collections import Counter, deque
from collections.abc import Hashable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain

import onnx
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

from tfdbg_cli.runtimes.patching import patch
from tfdbg_cli.runtimes.tvm import internals
from tfdbg_cli.runtimes.tvm.internals import address_of
from tfdbg_cli.runtimes.tvm.kernels import RESHAPE, kernel_op_of, op_of
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.values import Value

Shape = tuple[int | None, ...]

_MOST_GRAPHS = 8
_MAY_BECOME_VIEWS = {
    "reshape",
    "squeeze",
    "expand_dims",
    "flatten",
    "transpose",
    "broadcast_to",
    "strided_slice",
    "take",
    "split",
    "concatenate",
}
_SAMPLED_ELEMENTS = 64


def fingerprint(value: Value) -> Hashable:
    flat = value.reshape(-1)
    return value.shape, flat[:: max(flat.size // _SAMPLED_ELEMENTS, 1)].tobytes()


@dataclass(eq=False)
class Binding:
    """A Relax op as it was imported. If `op` is empty, it is an input of the function."""

    op: str = ""
    inputs: Sequence[Binding] = ()
    constants: Sequence[Hashable] = ()
    shape: Shape | None = None
    axes: tuple[int, ...] | None = None
    node: str = ""
    node_op: str = ""
    tensors: dict[int, str] = field(default_factory=dict)  # by slot; empty inside a node that takes several ops
    readers: list[Binding] = field(default_factory=list)
    depends_on_input: bool = True  # false if it depends on constants alone, so that it may have been folded


@dataclass
class ImportedGraph:
    inputs: dict[str, Binding]
    bindings: Sequence[Binding]
    weight_names: dict[Hashable, str]


@contextmanager
def noting_imports(graphs: deque[ImportedGraph]) -> Iterator[None]:
    original = ONNXGraphImporter.from_onnx

    def noting(importer: ONNXGraphImporter, graph: onnx.GraphProto, *args: object, **kwargs: object) -> object:
        module = original(importer, graph, *args, **kwargs)
        with suppress(Exception):  # the kernels then keep their own names
            graphs.appendleft(_read_graph(module["main"], graph, internals.expressions_by_name(importer)))
        return module

    with ExitStack() as undo:
        patch(undo, ONNXGraphImporter, "from_onnx", noting)
        yield


def recent_graphs() -> deque[ImportedGraph]:
    return deque(maxlen=_MOST_GRAPHS)


def models_in_scope() -> list[onnx.ModelProto]:
    """The ONNX models that the calling code holds, for a VM that was built before tfdbg was watching."""
    values = (value for variables in user_variables() for value in list(variables.values()))
    found = {id(value): value for value in values if type(value) is onnx.ModelProto}
    return list(found.values())[:_MOST_GRAPHS]


def import_again(models: Sequence[onnx.ModelProto], shapes: Sequence[Shape]) -> Sequence[ImportedGraph]:
    """A model with dynamic shapes is imported twice, as it is and with these shapes: either may have been compiled."""
    graphs = recent_graphs()
    with noting_imports(graphs), warnings.catch_warnings(action="ignore"):
        for model in models:
            stored = {weight.name for weight in model.graph.initializer}
            inputs = [info for info in model.graph.input if info.name not in stored]
            fixed = {info.name: list(shape) for info, shape in zip(inputs, shapes, strict=False)}
            is_dynamic = any(not size.dim_value for info in inputs for size in info.type.tensor_type.shape.dim)
            for shape_dict in ({}, fixed) if is_dynamic else ({},):
                with suppress(Exception):  # then it is not what the VM runs
                    from_onnx(model, shape_dict)
    return graphs


def _read_graph(function: relax.Function, graph: onnx.GraphProto, expressions: dict[str, relax.Expr]) -> ImportedGraph:
    # The op and output slot of each variable, and of the expression bound to it, by address.
    known: dict[int, tuple[Binding, int]] = {address_of(param): (Binding(), 0) for param in function.params}
    inputs = {param.name: known[address_of(param)][0] for param in function.params}
    bindings = []
    for statement in chain.from_iterable(block.bindings for block in function.body.blocks):
        value = statement.value
        if isinstance(value, relax.TupleGetItem) and address_of(value.tuple_value) in known:
            found = known[address_of(value.tuple_value)][0], value.index
        elif address_of(value) in known:
            found = known[address_of(value)]
        elif isinstance(value, relax.Call) and isinstance(value.op, tvm.ir.Op):
            found = _read_call(value, known), 0
            bindings.append(found[0])
        else:
            continue
        known[address_of(statement.var)] = known[address_of(value)] = found
    weight_names = {}
    for name, expression in expressions.items():
        if (data := _constant_in(expression)) is not None:
            weight_names[fingerprint(data)] = name
        elif address_of(expression) in known and not (binding := known[address_of(expression)][0]).op:
            binding.tensors.setdefault(0, name)
    for node in graph.node:
        for name in node.output:
            binding, slot = known.get(address_of(expressions.get(name)), (Binding(), 0))
            if binding.op and slot not in binding.tensors:
                binding.tensors[slot] = name
                _assign_to_node(binding, node.name or name, node.op_type)
    return ImportedGraph(inputs, bindings, weight_names)


def _constant_in(expression: relax.Expr) -> Value | None:
    data = getattr(expression, "value", None) if type(expression).__name__ == "GenericConst" else None
    return data.numpy() if isinstance(data, tvm.runtime.Tensor) else None


def _read_call(call: relax.Call, known: dict[int, tuple[Binding, int]]) -> Binding:
    args = [field for arg in call.args for field in (arg.fields if isinstance(arg, relax.Tuple) else [arg])]
    op = op_of(call.args[0].name_hint) if call.op.name == "relax.call_tir" else kernel_op_of(call.op.name)
    inputs = [
        known[address_of(arg)][0] for arg in args if address_of(arg) in known and isinstance(arg.ty, relax.TensorType)
    ]
    constants = [fingerprint(data) for arg in args if (data := _constant_in(arg)) is not None and data.ndim]
    sizes = getattr(getattr(call.ty, "shape", None), "values", None)
    shape = None if sizes is None else tuple(getattr(size, "value", None) for size in sizes)
    axes = getattr(call.attrs, "axis", getattr(call.attrs, "axes", None))
    binding = Binding(op, inputs, constants, shape, depends_on_input=any(source.depends_on_input for source in inputs))
    if axes is not None:
        binding.axes = (axes,) if isinstance(axes, int) else tuple(map(int, axes))
    for source in inputs:
        source.readers.append(binding)
    return binding


def _assign_to_node(last: Binding, node: str, op: str) -> None:
    """An ONNX node became this op, and those before it that belong to no other node."""
    pending = [last]
    while pending:
        binding = pending.pop()
        if binding.op and not binding.node:
            binding.node, binding.node_op = node, op
            pending += binding.inputs


class Matcher:
    """Finds the kernels of one call in a graph, given in the order that they ran."""

    def __init__(self, graph: ImportedGraph) -> None:
        self.graph = graph
        self._order = {binding: position for position, binding in enumerate(graph.bindings)}
        self._done: set[Binding] = set()

    def match(
        self, symbol: str, inputs: Sequence[Binding], weights: Sequence[Hashable], shape: tuple[int, ...]
    ) -> Sequence[Binding]:
        """The ops that a kernel computes, in order. Empty if the kernel is not found."""
        given = {binding for binding in inputs if binding.depends_on_input}
        candidates = []
        for group in self._groups(symbol, given):
            reads = {source for binding in group for source in binding.inputs if source.depends_on_input}
            if reads.difference(group) == given and _fits(group[-1].shape, shape):
                constants = [constant for binding in group for constant in binding.constants]
                # A weight may have been folded into another, so weights only break ties.
                evidence = sum(constant in weights for constant in constants)
                evidence += sum(source in inputs for source in group[0].inputs)
                candidates.append((-len(group), -evidence, self._order[group[-1]], group))
        group = min(candidates, key=lambda candidate: candidate[:3])[3] if candidates else []
        self._done.update(group)
        return group

    def _groups(self, symbol: str, given: set[Binding]) -> Iterator[list[Binding]]:
        """Each set of ops that starts from the given values, ends in one op, and fits the kernel's name."""
        name = f"_{op_of(symbol)}_"
        fused = symbol.startswith("fused_")

        def is_named(op: str, times: int = 1) -> bool:
            if fused:
                return name.replace("_", "__").count(f"_{op}_".replace("_", "__")[1:-1]) >= times
            return name == f"_{op}_" or (symbol == RESHAPE and op in _MAY_BECOME_VIEWS)

        starts = [reader for binding in given for reader in binding.readers]
        pending = deque(
            starts if given else (binding for binding in self.graph.bindings if not binding.depends_on_input)
        )
        groups: dict[Binding, set[Binding]] = {}
        while pending:
            binding = pending.popleft()
            sources = [source for source in binding.inputs if source.depends_on_input and source not in given]
            if binding in self._done or binding in groups or not all(source in groups for source in sources):
                continue
            group = {binding}.union(*(groups[source] for source in sources))
            if all(is_named(op, times) for op, times in Counter(member.op for member in group).items()):
                groups[binding] = group
                pending += binding.readers if fused and given else ()
                yield sorted(group, key=self._order.__getitem__)


def _fits(declared: Shape | None, shape: tuple[int, ...]) -> bool:
    if declared is None:
        return True
    return len(declared) == len(shape) and all(a in (None, b) for a, b in zip(declared, shape, strict=True))
