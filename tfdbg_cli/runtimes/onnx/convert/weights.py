"""The temporary folder that holds the large weights of every trial model."""

import itertools
from pathlib import Path

import numpy as np
import onnx
from onnx import ModelProto, TensorProto, external_data_helper, numpy_helper

from tfdbg_cli.runtimes.onnx.convert.graphs import copy_of
from tfdbg_cli.runtimes.onnx.model.loading import from_raw
from tfdbg_cli.trace.values import Value

# Smaller tensors stay in the graph, where shape inference can read them. The onnx package draws the same line.
LARGE_BYTES = 1024
_ALIGNMENT = 64
_OWN_FILE = "weights"


class Workspace:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._numbers = itertools.count()

    def store(self, name: str, value: Value) -> TensorProto:
        """An initializer with this value, which refers to the workspace for its data if it is large."""
        tensor = numpy_helper.from_array(value, name)
        if len(tensor.raw_data) < LARGE_BYTES:
            return tensor
        with (self.folder / _OWN_FILE).open("ab") as file:
            file.write(bytes(-file.tell() % _ALIGNMENT))
            offset = file.tell()
            length = file.write(tensor.raw_data)
        # A message keeps the memory of a field that was cleared, so this is a new one.
        stored = TensorProto(
            name=name, data_type=tensor.data_type, dims=tensor.dims, data_location=TensorProto.EXTERNAL
        )
        for key, entry in {"location": _OWN_FILE, "offset": offset, "length": length}.items():
            stored.external_data.add(key=key, value=str(entry))
        return stored

    def read(self, tensor: TensorProto) -> Value:
        if not is_large(tensor):
            return numpy_helper.to_array(tensor)
        place = external_data_helper.ExternalDataInfo(tensor)
        raw = np.fromfile(self.folder / place.location, np.uint8, place.length or -1, offset=place.offset or 0)
        return from_raw(raw, tensor.data_type, tuple(tensor.dims))

    def new_path(self) -> Path:
        return self.folder / f"model{next(self._numbers)}.onnx"

    def write(self, model: ModelProto) -> Path:
        path = self.new_path()
        path.write_bytes(model.SerializeToString())
        return path

    def export(self, model: ModelProto, path: Path, data_file: Path | None) -> None:
        """Write a model that needs no workspace. Its large weights go in `data_file`, or else in the model's file."""
        whole = copy_of(model)
        external_data_helper.load_external_data_for_model(whole, str(self.folder))
        if data_file:
            for tensor in whole.graph.initializer:
                if len(tensor.raw_data) >= LARGE_BYTES:
                    external_data_helper.set_external_data(tensor, data_file.name)
        onnx.save_model(whole, path, format="protobuf")


def is_large(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def bytes_of(tensor: TensorProto) -> int:
    return int(external_data_helper.ExternalDataInfo(tensor).length or 0) if is_large(tensor) else tensor.ByteSize()


def size_of(model: ModelProto) -> int:
    """Within a few bytes for each weight of what `Workspace.export` writes."""
    return model.ByteSize() + sum(bytes_of(tensor) for tensor in model.graph.initializer if is_large(tensor))
