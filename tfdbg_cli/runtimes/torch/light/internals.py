"""The private names of torch that only light watching relies on. Importing this module checks that they are there."""

from collections.abc import Callable
from operator import attrgetter
from types import CodeType
from typing import Any, TypeVar

import torch

from tfdbg_cli.runtimes.torch.internals import _patch_point, _require

# Function modes.

pop_function_mode: Callable[[], object] = _require("_C._pop_torch_function_stack")
push_function_mode: Callable[[object], None] = _require("_C._push_on_torch_function_stack")
function_mode_count: Callable[[], int] = _require("_C._len_torch_function_stack")
# A function of torch that is written in Python reaches a mode through this one.
OVERRIDE_DISPATCHER: CodeType = _require("overrides.handle_torch_function.__code__")
is_transforming: Callable[[], bool] = _require("_C._are_functorch_transforms_active")
is_autocasting: Callable[[], bool] = _require("_C._is_any_autocast_enabled")

# Tensors.

base_of: Callable[[torch.Tensor], torch.Tensor | None] = attrgetter("_base")
foreach_norm: Callable[..., list[torch.Tensor]] = _require("_foreach_norm")
_Result = TypeVar("_Result")
_set_grad_enabled = _require("_C._set_grad_enabled")
_set_write_counts = _require("_C._autograd._unsafe_set_version_counter")


def set_write_count(native: torch.Tensor, count: int) -> None:
    if torch.__version__ >= "2.7":
        _set_write_counts((native,), (count,))
    else:
        _set_write_counts(native, count)


def without_grad(function: Callable[..., _Result], *args: Any) -> _Result:
    """Like a call under `torch.no_grad`, which takes as long as a small op."""
    was_enabled = torch.is_grad_enabled()
    _set_grad_enabled(False)
    try:
        return function(*args)
    finally:
        _set_grad_enabled(was_enabled)


def local_part(native: torch.Tensor) -> torch.Tensor:
    """This rank's part of a DTensor, and all of any other tensor."""
    part: torch.Tensor = getattr(native, "_local_tensor", native)
    return part


# Autograd.

CUSTOM_FUNCTION: type = _require("autograd.function._SingleLevelFunction")  # `Function.apply` ends in its `apply`
native_apply: Any = vars(_require("_C._FunctionBase"))["apply"]
after_backward: Callable[[Callable[[], None]], None] = _require("autograd.Variable._execution_engine.queue_callback")
MODULE_DUNDER_CALL = _patch_point("nn.Module.__call__")

# Loss scalers.


def scale_of(scaler: torch.amp.GradScaler) -> torch.Tensor | None:
    return scaler._scale


def forget_step(scaler: torch.amp.GradScaler) -> None:
    """Make a scaler ready for the next step, and leave its scale as it is."""
    scaler._per_optimizer_states.clear()


def overflow_flags(scaler: torch.amp.GradScaler) -> list[torch.Tensor]:
    """What `unscale_` found in this step. The scaler skips the update unless all are zero."""
    states = scaler._per_optimizer_states.values()
    return [flag for state in states for flag in state["found_inf_per_device"].values()]


# The compiler.


def never_compile(code: CodeType) -> None:
    """Keep the compiler from taking a call of this code for a new function to compile."""
    torch._dynamo.eval_frame.skip_code(code)
