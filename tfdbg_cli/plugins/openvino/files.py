"""Opens a model for tfdbg to run by itself: an IR file, an ONNX file, or one of OpenVINO's objects."""

import textwrap
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import openvino as ov

from tfdbg_cli.plugin import BadInput, Input, RunnableModel, Unsupported, drive
from tfdbg_cli.plugins.op_graph import Value, own_calls
from tfdbg_cli.plugins.openvino.kernels import IN_FLOAT32, PRECISION, own_core
from tfdbg_cli.plugins.openvino.program import InferCall, Program
from tfdbg_cli.plugins.openvino.sources import note_model, program_of
from tfdbg_cli.plugins.openvino.values import dtype_of

_MOST_REASON_CHARACTERS = 400


class OpenVinoModel(RunnableModel):
    def __init__(self, name: str, program: Program, notices: Sequence[str] = ()) -> None:
        self._name, self._program, self._notices = name, program, notices

    @property
    def name(self) -> str:
        return self._name

    def inputs(self) -> Sequence[Input]:
        ports = zip(self._program.inputs, self._program.input_ports, strict=True)
        return [Input(name, dtype_of(port.get_element_type()), _shape_of(port)) for name, port in ports]

    def run(self, feed: Mapping[str, Value], observer: Any, notices: Sequence[str] = ()) -> object:
        program = self._program
        with own_calls():
            request = program.compiled.create_infer_request()
        tensors = program.tensors_for(feed)
        call = InferCall(program, request, program.feed_of(request, tensors), lambda: request.infer(tensors))
        call.notices = [*notices, *self._notices, *call.notices]
        return drive(call, observer)


def load_model(target: Any) -> RunnableModel:
    """A compiled model or a request keeps its device and precision. Anything else runs on the CPU, in float32."""
    if isinstance(target, ov.CompiledModel | ov.InferRequest):
        return OpenVinoModel(type(target).__name__, program_of(target))
    if isinstance(target, ov.Model):
        return _compile(target.get_friendly_name(), target)
    path = Path(target)
    weights = _weights_file(path)
    try:
        model = own_core().read_model(path, weights) if weights else own_core().read_model(path)
    except RuntimeError as error:
        raise BadInput(f"OpenVINO cannot read {path}: {_in_brief(error)}") from None
    return _compile(str(path), model)


def load_onnx(source: Path | RunnableModel) -> RunnableModel:
    name, file = (str(source), source) if isinstance(source, Path) else (source.name, source.file)
    if file is None:
        raise Unsupported(f"{name} has no file for OpenVINO to read.")
    try:
        model = own_core().read_model(file)
    except RuntimeError as error:
        raise BadInput(f"OpenVINO cannot read {name}: {_in_brief(error)}") from None
    loaded = _compile(name, model)
    loaded.label_suffix = ", on OpenVINO"
    return loaded


def _compile(name: str, model: ov.Model) -> OpenVinoModel:
    try:
        with own_calls():
            compiled = own_core().compile_model(model, "CPU", IN_FLOAT32)
    except RuntimeError as error:
        raise BadInput(f"OpenVINO cannot compile {name} for the CPU: {_in_brief(error)}") from None
    usual = own_core().get_property("CPU", PRECISION).get_type_name()
    notice = f"OpenVINO was asked for float32, and on this CPU it uses {usual} by default. To see that, compile the "
    notice += "model in a script."
    return OpenVinoModel(name, note_model(compiled, model), [] if usual == "f32" else [notice])


def _weights_file(path: Path) -> Path | None:
    """Check an IR file and its weights, since OpenVINO's own errors do not say which is at fault."""
    needed = _bytes_of_weights(path)
    if not needed:
        return None
    weights = path.with_suffix(".BIN" if path.with_suffix(".BIN").is_file() else ".bin")
    if not weights.is_file():
        raise BadInput(f"{path} keeps its weights in {weights.name}, which is not beside it. Copy the two together.")
    if (size := weights.stat().st_size) < needed:
        raise BadInput(
            f"{weights} is cut short: it has {size:,} bytes, and {path.name} needs {needed:,}. Copy it again."
        )
    return weights


def _bytes_of_weights(path: Path) -> int:
    needed, root = 0, None
    try:
        with path.open("rb") as file:
            for _, element in ElementTree.iterparse(file, ["start"]):
                root = root or element.tag
                if root != "net":
                    raise BadInput(f"{path} is XML, but not an OpenVINO model: its root is <{root}>, not <net>.")
                place = element.get("offset", ""), element.get("size", "")
                if element.tag == "data" and all(number.isdecimal() for number in place):
                    needed = max(needed, sum(map(int, place)))
    except (ElementTree.ParseError, LookupError, ValueError) as error:
        if root:
            raise BadInput(f"{path} is cut short or damaged ({error}). Save or copy the model again.") from None
        raise BadInput(f"{path} is not XML, so it is not an OpenVINO model ({error}).") from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None
    return needed


def _shape_of(port: ov.ConstOutput) -> tuple[int | str, ...] | None:
    shape = port.get_partial_shape()
    return tuple(size.get_length() if size.is_static else "" for size in shape) if shape.rank.is_static else None


def _in_brief(error: Exception) -> str:
    """OpenVINO puts a line for each C++ function that passed the error on before the cause."""
    lines = [line for line in str(error).splitlines() if not line.startswith(("Exception from ", "Check '"))]
    return textwrap.shorten(" ".join(lines).strip() or str(error), _MOST_REASON_CHARACTERS)
