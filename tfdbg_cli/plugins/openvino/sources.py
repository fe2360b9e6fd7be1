"""Knows which model each compiled model came from, since a compiled model does not give its graph back.

While a script is watched, each model is noted as it is compiled. For one that was compiled before, the program's own
models and the files that it names are tried, and one is used only if it gives the very same results.
"""

import gc
import os
import sys
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from weakref import WeakKeyDictionary

import numpy as np
import openvino as ov

from tfdbg_cli.plugin import Unsupported
from tfdbg_cli.plugins.op_graph import Value
from tfdbg_cli.plugins.openvino.kernels import own_core
from tfdbg_cli.plugins.openvino.program import Program

_SUFFIXES = (".xml", ".onnx", ".tflite")
_MOST_FRAMES = 16
_MOST_PATH_CHARACTERS = 4096
_NOT_FOUND = (
    "OpenVINO does not give back the graph of a compiled model, and the program no longer has the model that this one "
    "came from. Compile it with tfdbg_cli.wrap(openvino.Core()), or run the script under tfdbg."
)

_programs: WeakKeyDictionary[ov.CompiledModel | ov.InferRequest, Program] = WeakKeyDictionary()


def note_model(compiled: ov.CompiledModel, model: ov.Model) -> Program:
    copy = model.clone()  # the program may go on to change its model; the weights are shared
    _programs[compiled] = Program(compiled, lambda program, feed: copy)
    return _programs[compiled]


def note_request(request: ov.InferRequest, compiled: ov.CompiledModel) -> None:
    _programs[request] = program_of(compiled)


def program_of(target: ov.CompiledModel | ov.InferRequest) -> Program:
    if target not in _programs:
        compiled = target.get_compiled_model() if isinstance(target, ov.InferRequest) else target
        _programs[target] = Program(compiled, _Search())
    return _programs[target]


class _Search:
    """Gathers the candidates at once, while the program has them, and tries them only if the graph is needed."""

    def __init__(self) -> None:
        self._models = [found for found in gc.get_objects() if type(found) is ov.Model]
        self._paths = list(dict.fromkeys(_paths_in_scope()))

    def __call__(self, program: Program, feed: Mapping[str, Value]) -> ov.Model:
        # The program's own feed may give all NaN on any model, so a harmless one must give the same results too.
        random = np.random.default_rng(0)
        harmless = {
            name: random.uniform(0.05, 0.95, value.shape).astype(value.dtype) if value.dtype.kind == "f" else value
            for name, value in feed.items()
        }
        for model in self._candidates():
            with suppress(RuntimeError, AttributeError):  # it does not compile, does not take the feed, or is closed
                if _same_ports(model, program) and _same_results(model, program, [feed, harmless]):
                    self._models = []
                    return model.clone()
        self._models, self._paths = [], []
        raise Unsupported(_NOT_FOUND)

    def _candidates(self) -> Iterator[ov.Model]:
        yield from self._models
        for path in self._paths:
            with suppress(RuntimeError):
                yield own_core().read_model(path)


def _paths_in_scope() -> Iterator[Path]:
    """The model files that the callers' variables, their literals or the command line name."""
    items: list[object] = list(sys.argv)
    frame = sys._getframe()
    for _ in range(_MOST_FRAMES):
        items += [*frame.f_locals.values(), *frame.f_globals.values(), *frame.f_code.co_consts]
        if frame.f_back is None:
            break
        frame = frame.f_back
    for item in items:
        text = os.fspath(item) if issubclass(type(item), str | os.PathLike) else None  # type: ignore[call-overload]
        is_name = isinstance(text, str) and len(text) < _MOST_PATH_CHARACTERS and text.lower().endswith(_SUFFIXES)
        if text and is_name and os.path.isfile(text):
            yield Path(text).absolute()


def _same_ports(model: ov.Model, program: Program) -> bool:
    def described(ports: list[ov.Output]) -> list[tuple[ov.Type, ov.PartialShape]]:
        return [(port.get_element_type(), port.get_partial_shape()) for port in ports]

    has_inputs = described(model.inputs) == described(program.input_ports)
    return has_inputs and described(model.outputs) == described(program.output_ports)


def _same_results(model: ov.Model, program: Program, feeds: list[Mapping[str, Value]]) -> bool:
    """Each side gets a request of its own, so the program's state is left alone."""
    sides = program.compiled, program.compile_alike(model, {})
    for feed in feeds:
        ours, theirs = (side.infer_new_request(program.tensors_for(feed)).to_tuple() for side in sides)
        if not all(map(_agree, ours, theirs)):
            return False
    return True


def _agree(ours: Value, theirs: Value) -> bool:
    if ours.shape != theirs.shape or ours.dtype.kind != "f":
        return np.array_equal(ours, theirs)
    # The program's settings, such as its number of threads, may change the order of a sum.
    largest = np.abs(ours[np.isfinite(ours)]).max(initial=0)
    return bool(np.allclose(ours, theirs, rtol=0, atol=1e-5 * largest, equal_nan=True))
