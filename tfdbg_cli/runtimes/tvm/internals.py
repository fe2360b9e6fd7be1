"""Every private name of TVM that the adapter relies on. `check` is called when the adapter loads."""

from collections.abc import Mapping, Sequence

import tvm
from tvm import relax
from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter
from tvm.runtime.vm import VirtualMachine

from tfdbg_cli.core.errors import Unsupported

_PRIVATE_NAMES = (
    (VirtualMachine, "_convert"),
    (VirtualMachine, "_convert_func_named_args"),
    (tvm.ir.Expr, "__chandle__"),
)


def check() -> None:
    for owner, name in _PRIVATE_NAMES:
        if not hasattr(owner, name):
            raise Unsupported(f"tfdbg needs {owner.__name__}.{name}, which TVM {tvm.__version__} does not have.")


def convert_inputs(
    machine: VirtualMachine, function: str, args: Sequence[object], kwargs: Mapping[str, object]
) -> list[object]:
    """The arguments of `set_input` as the VM stores them: in the function's order, and as TVM's own tensors."""
    converted: list[object] = []
    for arg in machine._convert_func_named_args(function, args, **kwargs) if kwargs else args:
        machine._convert(arg, converted)
    return converted


def parameter_names(module: tvm.runtime.Module, function: str) -> list[str]:
    """`module` is a virtual machine's."""
    count = module["get_function_arity"](function)
    return [str(module["get_function_param_name"](function, position)) for position in range(count)]


def expressions_by_name(importer: ONNXGraphImporter) -> dict[str, relax.Expr]:
    """What each ONNX tensor became, once the importer has run."""
    return dict(importer._nodes)


def address_of(expression: object) -> int:
    """Identifies an expression, whose Python wrapper is new on each access. Anything else gives 0."""
    return int(expression.__chandle__()) if isinstance(expression, tvm.ir.Expr) else 0
