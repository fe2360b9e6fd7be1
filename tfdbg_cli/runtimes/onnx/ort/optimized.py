"""Asks ONNX Runtime for the optimised graph, which is the one that it really runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from tempfile import TemporaryDirectory

from onnx import ModelProto, TensorProto, helper
from onnxruntime import InferenceSession

from tfdbg_cli.runtimes.onnx.model.loading import has_no_data
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, SessionCloner

# ONNX Runtime puts this before the names of the Casts that it adds to widen float16, and of the widened tensors.
WIDENED = "InsertedPrecisionFreeCast_"

_DATA_FILE_KEY = "session.optimized_model_external_initializers_file_name"
_FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS = 4


@contextmanager
def saving_session(
    cloner: SessionCloner, model: ModelProto, **settings: object
) -> Iterator[tuple[InferenceSession, Path]]:
    """A clone of the program's session, and the file where it saved its graph. The file lasts for the block."""
    with TemporaryDirectory(prefix="tfdbg-") as folder:
        path = Path(folder, "optimized.onnx")
        settings |= {"optimized_model_filepath": str(path), "profile_file_prefix": str(Path(folder, "profile"))}
        yield cloner.clone(model.SerializeToString(), {_DATA_FILE_KEY: "weights"}, **settings), path


@contextmanager
def optimized_session(
    cloner: SessionCloner, model: ModelProto | None = None
) -> Iterator[tuple[InferenceSession, ModelSource]]:
    """A session whose model is the optimised graph, and its source, which can still be read after the block.

    `model` is optimised in place of the program's own, if it is given.
    """
    with TemporaryDirectory(prefix="tfdbg-", ignore_cleanup_errors=True) as folder:
        path = Path(folder, "optimised.onnx")
        loadable = cloner.source.loadable() if model is None else model.SerializeToString()
        cloner.clone(loadable, {_DATA_FILE_KEY: f"{path.name}.data"}, optimized_model_filepath=str(path))
        yield cloner.clone(str(path), graph_optimization_level=UNOPTIMIZED), ModelSource(path)


def without_weights(model: ModelProto) -> ModelProto:
    """A copy that takes its large weights as inputs, and so loads at once."""
    copy = ModelProto()
    copy.CopyFrom(model)
    copy.ir_version = max(copy.ir_version, _FIRST_IR_VERSION_WITH_PRIVATE_WEIGHTS)
    graph = copy.graph
    inputs = {info.name for info in graph.input}
    for position, tensor in reversed(list(enumerate(graph.initializer))):
        if tensor.data_location == TensorProto.EXTERNAL or has_no_data(tensor):
            if tensor.name not in inputs:
                graph.input.append(helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
            del graph.initializer[position]
    return copy
