"""Asks ONNX Runtime what it makes of a model: the graph that it really runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from onnx import ModelProto, TensorProto, helper

from tfdbg_cli.runtimes.onnx.model.loading import is_hollow
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.ort.host import OrtHost
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED

# Starts the name of each Cast that widens float16 for a provider, and of each tensor that is so widened.
WIDENED = "InsertedPrecisionFreeCast_"

_DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"
_FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS = 4


@contextmanager
def saving_session(host: OrtHost, model: ModelProto, **settings: Any) -> Iterator[tuple[Any, Path]]:
    """A twin of the program's session, and the file of its graph, whose folder lasts as long as the block."""
    with TemporaryDirectory(prefix="tfdbg-") as folder:
        path = Path(folder, "optimized.onnx")
        settings |= {"optimized_model_filepath": str(path), "profile_file_prefix": str(Path(folder, "profile"))}
        yield host.twin(model.SerializeToString(), {_DATA_FILE_KEY: "weights"}, **settings), path


@contextmanager
def optimized_host(host: OrtHost) -> Iterator[OrtHost]:
    """Runs the optimised graph as it stands. Its files are held open, and so outlive the block."""
    with TemporaryDirectory(prefix="tfdbg-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimised.onnx")
        host.twin(host.source.loadable(), {_DATA_FILE_KEY: f"{path.name}.data"}, optimized_model_filepath=str(path))
        yield OrtHost(host.twin(str(path), graph_optimization_level=UNOPTIMIZED), ModelSource(path))


def without_weights(model: ModelProto) -> ModelProto:
    """A copy that takes its large weights as inputs, and so loads at once."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, _FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS)
    graph = copy.graph
    inputs = {info.name for info in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == TensorProto.EXTERNAL or is_hollow(tensor):
            if tensor.name not in inputs:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[position]
    return copy
