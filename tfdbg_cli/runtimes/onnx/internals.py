"""Every private name of ONNX Runtime and of the onnx package that the adapter relies on.

Importing this loads neither package. The modules that load one call its `check_` function first.
"""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING

from tfdbg_cli.core.errors import Unsupported

if TYPE_CHECKING:
    from onnx.reference import ReferenceEvaluator
    from onnx.reference.op_run import OpRun
    from onnxruntime import InferenceSession, IOBinding, SessionOptions

    from tfdbg_cli.trace.values import Value


def check_onnxruntime() -> None:
    import onnxruntime

    names = ("_model_path", "_model_bytes", "_sess", "_sess_options_initial")
    _require_attributes(onnxruntime.InferenceSession, names, "ONNX Runtime", onnxruntime.__version__)


def check_evaluator() -> None:
    import onnx.reference

    _require_attributes(onnx.reference.ReferenceEvaluator, ("proto_", "new_ops_"), "onnx", onnx.__version__)


def loaded_model(session: InferenceSession) -> str | bytes:
    """The path or the bytes that the session was made from."""
    return session._model_path or session._model_bytes or b""


def copy_of_options(session: InferenceSession) -> SessionOptions:
    """A new object that holds all of the session's options except its custom ops."""
    return session._sess.session_options


def given_options(session: InferenceSession) -> SessionOptions | None:
    """The very object that the program passed to the constructor, which does hold the custom ops."""
    return session._sess_options_initial


def unchecked_run(session: InferenceSession) -> Callable[[Sequence[str], Mapping[str, Value], None], list[Value]]:
    """The session's `run` without the Python class's checks of its arguments, which cost as much as a small op."""
    return session._sess.run  # type: ignore[no-any-return]


def remembered_bindings(binding: IOBinding) -> tuple[dict[str, object], list[str]]:
    """The inputs and the output names that a binding itself remembers. Older releases remember nothing."""
    inputs = {
        name: binding._numpy_obj_references.get(name) if value is None else value
        for name, value in getattr(binding, "_bound_inputs", {}).items()
    }
    known = {name: value for name, value in inputs.items() if value is not None}
    return known, list(getattr(binding, "_bound_outputs", ()))


def evaluated_proto(evaluator: ReferenceEvaluator) -> object:
    """The model, graph, function or node that the evaluator was made from."""
    return evaluator.proto_


def custom_ops(evaluator: ReferenceEvaluator) -> list[type[OpRun]]:
    return list(evaluator.new_ops_.values())


def dequantize_linear_19() -> type[OpRun]:
    """The evaluator's implementation of DequantizeLinear at opset 19."""
    import onnx

    try:
        from onnx.reference.ops.op_dequantize_linear import DequantizeLinear_19
    except ImportError:
        raise _lacks("onnx", onnx.__version__, "DequantizeLinear_19") from None
    return DequantizeLinear_19


def _require_attributes(owner: type, names: Sequence[str], package: str, version: str) -> None:
    """These are attributes of instances, and no instance exists yet, so look for them in the code of the methods."""
    members = (member for base in owner.__mro__ for member in vars(base).values())
    methods = map(inspect.unwrap, filter(inspect.isfunction, members))
    used = {name for method in methods if inspect.isfunction(method) for name in method.__code__.co_names}
    for name in names:
        if name not in used:
            raise _lacks(package, version, f"{owner.__name__}.{name}")


def _lacks(package: str, version: str, name: str) -> Unsupported:
    return Unsupported(f"{package} {version} lacks {name}, which tfdbg relies on. Install an earlier release of it.")
