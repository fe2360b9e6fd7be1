"""Loads a .keras file in Keras's safe mode, and refuses by name whatever in it would need code."""

import json
import textwrap
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from tfdbg_cli.core.errors import BadInput, Unsupported, describe_exception
from tfdbg_cli.core.names import first_few
from tfdbg_cli.core.registries import DebugGraphDecoratorRegistry
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.feeds.signature import Input
from tfdbg_cli.runtimes.models import RunnableModel
from tfdbg_cli.trace.control import Observer, Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

# These hold a Python function, a SavedModel or a pickle. Some releases of Keras load them even in safe mode.
_HOLD_CODE = ("Lambda", "TFSMLayer", "TorchModuleWrapper")
_MOST_CONFIG_BYTES = 256 << 20
_MOST_NAMED = 4
_MOST_REASON_CHARACTERS = 300


class KerasModel(RunnableModel):
    needs_statistics = True

    def __init__(self, path: Path, model: Any, backend: str, optimize: bool) -> None:
        self._path, self._model, self._optimize = path, model, optimize
        self._adapter = DebugGraphDecoratorRegistry.create_decorator(None, backend)

    @property
    def name(self) -> str:
        return str(self._path)

    def inputs(self) -> Sequence[Input]:
        return [
            Input(
                tensor.name,
                np.dtype(object if tensor.dtype == "string" else tensor.dtype),
                tuple("" if size is None else size for size in tensor.shape),
            )
            for tensor in self._model.inputs
        ]

    def run(self, feed: Mapping[str, Value], observer: Observer, notices: Sequence[str] = ()) -> object:
        import keras

        values = [feed[tensor.name] for tensor in self._model.inputs]
        # A Sequential model has no structure of inputs to follow, since it has only one.
        is_nested = not isinstance(self._model, keras.Sequential)
        inputs = keras.tree.pack_sequence_as(self._model.input, values) if is_nested else values[0]
        attachment = Attachment(_WithNotices(observer, notices), self._optimize)
        return self._adapter.decorate(self._model, attachment)(inputs)


class _WithNotices:
    """An observer that adds notices to each run, and leaves the rest to another."""

    def __init__(self, observer: Observer, notices: Sequence[str]) -> None:
        self._observer, self._notices = observer, notices

    def run_starting(self, run: Run) -> Plan:
        run.notices += self._notices
        return self._observer.run_starting(run)

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._observer.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        self._observer.run_finished(run)


def load_model(path: Path, optimize: bool) -> KerasModel:
    objects = list(_objects_in(_config_of(path)))
    if with_code := [_described(found) for found in objects if found["class_name"] in _HOLD_CODE]:
        raise _needs_code(path, with_code, "safe_mode=False")
    if not find_spec("keras"):
        raise Unsupported('Keras is not installed. In a checkout of tfdbg, run: pip install ".[tensorflow]"')
    import keras

    try:
        model = keras.saving.load_model(path, compile=False, safe_mode=True)
    except Exception as error:
        if custom := [_described(found) for found in objects if _is_custom(found)]:
            raise _needs_code(path, custom, "custom_objects={...}") from None
        reason = textwrap.shorten(describe_exception(error), _MOST_REASON_CHARACTERS)
        raise BadInput(f"Keras cannot load {path} in its safe mode: {reason}") from None
    if not getattr(model, "inputs", None):
        raise BadInput(f"{path} does not say what its inputs are. Call it in a script, and give tfdbg that script.")
    return KerasModel(path, model, keras.backend.backend(), optimize)


def _config_of(path: Path) -> object:
    try:
        with zipfile.ZipFile(path) as archive:
            if archive.getinfo("config.json").file_size > _MOST_CONFIG_BYTES:
                raise BadInput(f"The config.json in {path} is over the limit of {_MOST_CONFIG_BYTES >> 20} MiB.")
            return json.loads(archive.read("config.json"))
    except KeyError:
        raise BadInput(f"{path} is not a Keras model: it has no config.json.") from None
    except (zipfile.BadZipFile, zlib.error, ValueError, RuntimeError, EOFError):
        raise BadInput(
            f"{path} is not a Keras 3 model, or is cut short. Save it again with model.save, or copy it again."
        ) from None
    except OSError as error:
        raise BadInput(f"Cannot read {path}: {error.strerror}.") from None


def _objects_in(config: object) -> Iterator[dict[str, Any]]:
    """Every layer, function and other object of the model. Those of its training are not loaded, so are left out."""
    pending = [config]
    for item in pending:
        if isinstance(item, dict):
            if "class_name" in item and "config" in item:
                yield item
            pending += (value for key, value in item.items() if key != "compile_config")
        elif isinstance(item, list):
            pending += item


def _is_custom(found: Mapping[str, Any]) -> bool:
    return "module" in found and str(found["module"]).partition(".")[0] != "keras"


def _described(found: Mapping[str, Any]) -> str:
    config, kind = found["config"], found["class_name"]
    if kind == "function":
        return f'the function "{config}"'
    name = config.get("name") if isinstance(config, dict) else None
    return f'the {kind} "{name}"' if name else f"a {kind}"


def _needs_code(path: Path, parts: Sequence[str], argument: str) -> BadInput:
    return BadInput(
        f"{path} needs Python code, for {first_few(list(dict.fromkeys(parts)), _MOST_NAMED)}, and tfdbg runs no code "
        "from a file. If you trust it, load it in a script, and give tfdbg that script:\n"
        f"    model = keras.saving.load_model({str(path)!r}, {argument})\n"
        "    model(inputs)"
    )
