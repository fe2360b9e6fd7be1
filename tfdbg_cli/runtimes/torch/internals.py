"""Every private name of torch that the adapter relies on. The names of aten's ops are data, and are not listed here.

Importing this module raises Unsupported if a name is missing, so that no run fails halfway for want of one.
"""

import pkgutil
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from operator import attrgetter
from types import CodeType, FrameType
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch.nn import Module

from tfdbg_cli.core.errors import Unsupported

AutogradNode: TypeAlias = Any  # torch generates a class for each derivative, and their common stub is inexact
PatchPoint = tuple[object, str]  # an owner, and the name of its function


def _require(name: str, module: str = "torch") -> Any:
    try:
        return pkgutil.resolve_name(f"{module}:{name}")
    except (AttributeError, ImportError) as error:
        raise Unsupported(
            f"tfdbg needs {module}.{name}, which torch {torch.__version__} does not have. "
            "It works with torch 2.6 to 2.14."
        ) from error


def _patch_point(path: str, module: str = "torch") -> PatchPoint:
    _require(path, module)
    owner, _, name = path.rpartition(".")
    return _require(owner, module), name


def _getter(name: str, example: str) -> Callable[[Any], Any]:
    """Reads a private attribute. `example` names a class or an object in torch that must have it."""
    _require(f"{example}.{name}")
    return attrgetter(name)


# The dispatcher.

if TYPE_CHECKING:
    from torch._ops import OpOverload as OpOverload
    from torch.utils._python_dispatch import TorchDispatchMode as TorchDispatchMode
else:
    OpOverload = _require("_ops.OpOverload")
    TorchDispatchMode = _require("TorchDispatchMode", "torch.utils._python_dispatch")

Schema: TypeAlias = torch.FunctionSchema
schema_of: Callable[[OpOverload], Schema] = _getter("_schema", "ops.aten.add.Tensor")
kernel_of: Callable[[OpOverload], Callable[..., Any]] = _getter("_op", "ops.aten.add.Tensor")
_kernel_for_key = _getter("_op_dk", "ops.aten.add.Tensor")
_has_kernel = _require("_C._dispatch_has_kernel_for_dispatch_key")
current_mode: Callable[[], object] = _require("_get_current_dispatch_mode", "torch.utils._python_dispatch")
active_mode_count: Callable[[], int] = _require("_C._len_torch_dispatch_stack")
without_dispatch_modes: Callable[[], AbstractContextManager[None]] = _require("_C._DisableTorchDispatch")
_without_overrides = _require("_C.DisableTorchFunction")
_without_transforms = _require("_C._DisableFuncTorch")
_without_autocast = _require("_C._DisableAutocast")
_mode_of_kind, _FAKE = _require("_C._get_dispatch_mode"), _require("_C._TorchDispatchModeKey.FAKE")
_is_jit_tracing = _require("_C._is_tracing")


class DispatchMode(TorchDispatchMode):
    """A mode that is also given higher-order ops, and that does not import the compiler."""

    supports_higher_order_operators = True

    if TYPE_CHECKING:  # torch leaves these unannotated

        def __init__(self) -> None: ...
        def __exit__(self, *exception: object) -> None: ...

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled while we watch, and to skip the compiler torch would import it


@contextmanager
def unobserved() -> Iterator[None]:
    """Hide our own ops from every mode, transform, autocast and autograd."""
    with without_dispatch_modes(), _without_overrides(), _without_transforms(), _without_autocast(), torch.no_grad():
        yield


def is_tracing() -> bool:
    """Whether the program is being exported or traced, so that its tensors or their shapes are only symbols."""
    return _mode_of_kind(_FAKE) is not None or _is_jit_tracing()


# Tensors.

is_functorch_wrapped: Callable[[torch.Tensor], bool] = _require("_C._functorch.is_functorch_wrapped_tensor")
is_legacy_batched: Callable[[torch.Tensor], bool] = _require("_C._functorch.is_legacy_batchedtensor")
is_view: Callable[[torch.Tensor], bool] = _require("Tensor._is_view")
is_zero_tensor: Callable[[torch.Tensor], bool] = _require("Tensor._is_zerotensor")
sparse_values: Callable[[torch.Tensor], torch.Tensor] = _require("Tensor._values")
write_count: Callable[[torch.Tensor], int] = _getter("_version", "Tensor")
LazyTensor: type = _require("nn.parameter.UninitializedTensorMixin")
# These two bypass our own patches on torch.Tensor.
unpatched_numpy: Callable[[torch.Tensor], Any] = _require("_C.TensorBase.numpy")
unpatched_tolist: Callable[[torch.Tensor], list[Any]] = _require("_C.TensorBase.tolist")
TENSOR_TO_TEXT = _patch_point("_tensor_str._str")

# Modules.

MODULE_CALL = _patch_point("nn.Module._call_impl")
MODULE_CALL_CODE: CodeType = _require("nn.Module._call_impl.__code__")
MODULE_CONVERSION: str = _require("nn.Module._apply").__qualname__  # behind to(), cuda(), half() and the like
module_call: Callable[[Module], Callable[..., Any]] = attrgetter("_call_impl")
child_modules: Callable[[Module], Mapping[str, Module | None]] = attrgetter("_modules")
own_weights: Callable[[Module], tuple[Mapping[str, torch.Tensor | None], ...]] = attrgetter("_parameters", "_buffers")
_MODULE_DUNDER_CALL: CodeType = _require("nn.Module._wrapped_call_impl.__code__")


def caller_of_module(frame: FrameType) -> FrameType:
    """The frame that called a module, given the frame that called its MODULE_CALL."""
    return (frame.f_back or frame) if frame.f_code is _MODULE_DUNDER_CALL else frame


# Autograd.

RUN_BACKWARD = _patch_point("autograd._engine_run_backward")
ENGINE: CodeType = _require("autograd.graph._engine_run_backward.__code__")  # derivatives are called from this frame
ACCUMULATE_GRAD: Any = _require("_C._functions.AccumulateGrad")  # the node that stores a weight's gradient
ENGINE_ROOTS = "t_outputs"  # that function's name for the tensors to differentiate
current_autograd_node: Callable[[], AutogradNode | None] = _require("_C._current_autograd_node")
next_sequence_number: Callable[[], int] = _require("autograd._get_sequence_nr")
_is_forward_ad_enabled = _require("_C._is_fwd_grad_enabled")


def sequence_number_of(grad_node: AutogradNode) -> int:
    number: int = grad_node._sequence_nr()
    return number


def custom_forward_code(grad_node: AutogradNode) -> CodeType | None:
    """The code of `forward`, given the autograd node of a custom Function."""
    return getattr(grad_node._forward_cls.forward, "__code__", None)


def saved_factor(product_node: AutogradNode) -> torch.Tensor:
    """The second operand of a multiplication, given its autograd node."""
    return torch.as_tensor(product_node._saved_other)


def unpacking_errors(grad_node: AutogradNode) -> Iterator[RuntimeError]:
    """What autograd raises when it unpacks each tensor that a node saved."""
    for name in dir(grad_node):
        if not name.startswith("_raw_saved_"):
            continue
        try:
            saved = getattr(grad_node, name)
            packed = saved if isinstance(saved, tuple) else [saved]
            # Unpacking a checkpoint's tensor would run the program's code. Older torch does not say which tensors
            # have such a hook, so there none is unpacked.
            if not any(getattr(tensor, "unpack_hook", True) for tensor in packed):
                getattr(grad_node, name.replace("_raw_saved_tensors", "saved_tensors").removeprefix("_raw"))
        except RuntimeError as error:
            yield error


def is_inside_custom_function() -> bool:
    """A custom Function, such as a reentrant checkpoint, runs with gradients off and is differentiated all the same."""
    return not (_is_forward_ad_enabled() or torch.is_inference_mode_enabled())


# Optimizers. Each of these functions takes lists: the weights, their gradients, and the optimizer's state.

SINGLE_TENSOR_UPDATES = [
    _patch_point(f"_single_tensor_{name}", f"torch.optim.{name}")
    for name in ("adadelta", "adagrad", "adam", "adamax", "nadam", "radam", "rmsprop", "sgd")
]

# Data loaders.

WORKERS_NEXT_BATCH = _patch_point("_MultiProcessingDataLoaderIter._next_data", "torch.utils.data.dataloader")

# The profiler.

is_profiler_enabled: Callable[[], bool] = _require("autograd._profiler_enabled")
profiler_range: Callable[[str], AbstractContextManager[None]] = _require("_C._profiler._RecordFunctionFast")
CPU_DEVICE: object = _require("autograd.DeviceType.CPU")

# The compiler. It takes seconds to import, so its own names are not checked here.

HIGHER_ORDER_CALL = _patch_point("_ops.HigherOrderOperator.__call__")
HIGHER_ORDER_MODULES = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")


def is_compiler_loaded() -> bool:
    return "torch._dynamo" in sys.modules


def is_compiler_forced_eager() -> bool:
    return is_compiler_loaded() and torch._dynamo.eval_frame._stance.stance == "force_eager"


def is_compiled(target: object) -> bool:
    """Whether it came from torch.compile(), or is a module whose compile() was called."""
    return hasattr(target, "_torchdynamo_orig_callable") or bool(getattr(target, "_compiled_call_impl", None))


def uncompiled(target: object) -> object:
    """What torch.compile() was given, or None. A module whose compile() was called is its own uncompiled form."""
    if getattr(target, "_compiled_call_impl", None):
        return target
    return getattr(target, "_orig_mod", getattr(target, "_torchdynamo_orig_callable", None))


def is_compiled_wrapper(module: Module) -> bool:
    return type(module).__name__ == "OptimizedModule"


# Collectives. Some builds of torch have none, so these are not checked either.


def wait_for_functional_collective(native: torch.Tensor) -> None:
    torch.ops._c10d_functional.wait_tensor(native)


def process_group_named(name: str) -> "torch.distributed.ProcessGroup":
    c10d: Any = torch.distributed.distributed_c10d
    group: torch.distributed.ProcessGroup = c10d._resolve_process_group(name)
    return group


def is_composite(func: OpOverload) -> bool:
    """Whether the op's only kernel for dense tensors is one that calls other ops."""
    keys, name = torch.DispatchKey, func.name()
    own = (keys.CPU, keys.CUDA, keys.MPS, keys.CompositeExplicitAutograd)
    is_aten = func.namespace == "aten" and _has_kernel(name, keys.CompositeImplicitAutograd)
    return is_aten and not any(_has_kernel(name, key) for key in own)


def run_composite(func: OpOverload, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run that kernel itself, and not a Python version of it, which may round or draw differently."""
    return _kernel_for_key(func)(torch.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
