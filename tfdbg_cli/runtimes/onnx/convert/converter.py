"""The converter that `tfdbg precision` uses for an ONNX model."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from onnx import ModelProto, TensorProto, external_data_helper, helper, inliner

from tfdbg_cli.core.errors import BadInput, Unsupported
from tfdbg_cli.runtimes.onnx.convert.float16 import Float16Graphs
from tfdbg_cli.runtimes.onnx.convert.graphs import nodes_in
from tfdbg_cli.runtimes.onnx.convert.preparing import prepared
from tfdbg_cli.runtimes.onnx.convert.weights import Workspace, bytes_of, is_large, size_of
from tfdbg_cli.runtimes.onnx.files import OnnxModel, has_onnxruntime, load_model
from tfdbg_cli.runtimes.onnx.model.loading import Model, domain_of, graphs_in
from tfdbg_cli.runtimes.onnx.true_float16 import TrueFloat16Backend
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.conversion import Candidate, Conversion, LoadedModel, Scheme, Values
from tfdbg_cli.trace.model import Execution, Node
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import as_value

# Without VNNI, an x86 processor can overflow as it sums the products of full 8-bit weights. Those of 7 bits cannot.
_SCHEMES = {
    "float16": (Scheme("float16"), Scheme("float16, float32 weights", wide_weights=True, fallback=True)),
    "int8": (
        Scheme("dynamic, per channel", per_channel=True),
        Scheme("dynamic, per tensor"),
        Scheme("static, per channel", per_channel=True, static=True),
        Scheme("static, per tensor", static=True),
        Scheme("dynamic, per channel, 7 bits", per_channel=True, weight_bits=7, fallback=True),
        Scheme("static, per channel, 7 bits", per_channel=True, weight_bits=7, static=True, fallback=True),
    ),
}
_QUANTISED_OPS = ("quantize", "qlinear", "integer", "nbits")  # parts of their names, in lower case
_HALVES = (TensorProto.FLOAT16, TensorProto.BFLOAT16)


class OnnxConverter:
    """Raises BadInput for a model that is narrow already."""

    schemes: Sequence[Scheme]
    original: LoadedModel
    nodes: Sequence[Node]
    files: Sequence[Path]

    def __init__(self, model: OnnxModel, dtype: str, scratch: Path) -> None:
        if not has_onnxruntime():
            raise Unsupported("tfdbg precision needs ONNX Runtime: pip install onnxruntime")
        self.dtype, self.schemes = dtype, _SCHEMES[dtype]
        self.original = _Loaded(model, has_float16=False)
        source = model.backend.replay.model
        data_files = _data_files(source)
        self.files = [*filter(None, [source.source.path]), *data_files]
        self.size = source.source.view().nbytes + sum(path.stat().st_size for path in data_files)
        self._has_data_file = bool(data_files)
        self._workspace = Workspace(scratch)
        self._traced = model
        self._model = prepared(model.backend.replay.program, self._workspace)
        if self._model.functions:  # their nodes can be converted one by one only as nodes of the graph
            self._traced = load_model(self._workspace.write(inliner.inline_local_functions(self._model)))
            self._model = prepared(self._traced.backend.replay.program, self._workspace)
        _refuse_narrow(self._model, model.name)
        self.nodes = self._traced.backend.replay.program.nodes
        self._float16: Float16Graphs | None = None

    def trace(self, feed: Values, plan: Plan) -> Run:
        observer = _OneRun(plan)
        self._traced.run(feed, observer)
        return observer.run

    def convert(self, scheme: Scheme, feeds: Sequence[Values]) -> Conversion:
        if self.dtype == "float16":
            self._float16 = self._float16 or Float16Graphs(self._model, self._workspace, self._foreign_dtypes(feeds[0]))
            keeping = partial(self._float16.keeping, wide_weights=scheme.wide_weights)
            return _Conversion(self, self._float16.costs(scheme.wide_weights), keeping)
        from tfdbg_cli.runtimes.onnx.convert.int8 import DynamicGraphs, StaticGraphs

        arguments = self._model, self._workspace, scheme
        graphs = StaticGraphs(*arguments, feeds) if scheme.static else DynamicGraphs(*arguments)
        return _Conversion(self, graphs.costs, graphs.keeping)

    def companions(self, path: Path) -> Sequence[Path]:
        return [Path(f"{path}.data")] if self._has_data_file else []

    def load(self, path: Path) -> "_Loaded":
        return _Loaded(load_model(path), has_float16=self.dtype == "float16")

    def load_graph(self, graph: ModelProto) -> "_Loaded":
        return self.load(self._workspace.write(graph))

    def save_graph(self, graph: ModelProto, path: Path) -> None:
        self._workspace.export(graph, path, next(iter(self.companions(path)), None))

    def _foreign_dtypes(self, feed: Values) -> dict[str, int]:
        """The element types of what the ops of other domains make, as one run shows them."""
        names = {name for node in self._model.graph.node if domain_of(node) for name in node.output}
        tensors = self.trace(feed, Plan(Level.STATISTICS)).tensors if names else ()
        known = {"float32": TensorProto.FLOAT, "int32": TensorProto.INT32, "int64": TensorProto.INT64}
        return {made.name: known[made.dtype] for made in tensors if made.name in names and made.dtype in known}


@dataclass
class _Conversion:
    converter: OnnxConverter
    costs: Mapping[str, int]
    graph_keeping: Callable[[Collection[str]], ModelProto]

    def keeping(self, nodes: Collection[str]) -> Candidate:
        return _Candidate(self.converter, self.graph_keeping(nodes))


class _Candidate:
    def __init__(self, converter: OnnxConverter, graph: ModelProto) -> None:
        self.size = size_of(graph)
        self._converter, self._graph = converter, graph

    def load(self) -> LoadedModel:
        return self._converter.load_graph(self._graph)

    def save(self, path: Path) -> None:
        self._converter.save_graph(self._graph, path)


class _Loaded:
    def __init__(self, model: OnnxModel, has_float16: bool) -> None:
        self._backends = [model.backend, *([TrueFloat16Backend(model.backend)] if has_float16 else [])]
        self._names = model.backend.output_names()

    def run(self, feed: Values) -> Values:
        return self._named(self._backends[0].run_values(feed))

    def run_every_way(self, feed: Values) -> Sequence[Values]:
        return [self._named(backend.run_values(feed)) for backend in self._backends]

    def _named(self, results: Sequence[object]) -> Values:
        return dict(zip(self._names, map(as_value, results), strict=True))


class _OneRun:
    """An observer that keeps the run."""

    run: Run

    def __init__(self, plan: Plan) -> None:
        self._plan = plan

    def run_starting(self, run: Run) -> Plan:
        self.run, run.number = run, 1
        return self._plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        pass


def _data_files(model: Model) -> list[Path]:
    tensors = [tensor for graph in graphs_in(model.proto.graph) for tensor in graph.initializer]
    tensors += (attribute.t for node in nodes_in(model.proto.graph) for attribute in node.attribute)
    places = {external_data_helper.ExternalDataInfo(tensor).location for tensor in tensors if is_large(tensor)}
    return [model.source.folder / place for place in sorted(places)]


def _refuse_narrow(model: ModelProto, name: str) -> None:
    """The error would be measured against results that have lost precision already."""
    advice = "Give the float32 model that it was made from."
    for node in nodes_in(model.graph):
        if any(part in node.op_type.lower() for part in _QUANTISED_OPS):
            raise BadInput(f'{name} is quantised already: its node "{node.name}" is a {node.op_type}. {advice}')
    stored: dict[int, int] = dict.fromkeys((TensorProto.FLOAT, *_HALVES), 0)
    for tensor in model.graph.initializer:
        stored[tensor.data_type] = stored.get(tensor.data_type, 0) + bytes_of(tensor)
    fed = {info.type.tensor_type.elem_type for info in model.graph.input}
    for half in _HALVES:
        if 2 * stored[half] > stored[TensorProto.FLOAT] or (half in fed and not stored[TensorProto.FLOAT]):
            raise BadInput(f"{name} is in {helper.tensor_dtype_to_np_dtype(half).name} already. {advice}")
