"""The private names of torch's compiler. Importing this loads the compiler, which takes seconds."""

import ctypes
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from importlib import import_module
from operator import attrgetter
from types import CellType, FrameType, FunctionType
from typing import Any

import torch

from tfdbg_cli.runtimes.patching import Function

# Each of these raises AttributeError on import if torch lacks the name.
_frames: Any = import_module("torch._dynamo.eval_frame")
_optimizers: Any = import_module("torch.optim.optimizer")
_extension: Any = torch._C
_innermost: Callable[[object], Function] = getattr(_frames, "innermost_backend", None) or _frames.innermost_fn
_convert_frame: Any = import_module("torch._dynamo.convert_frame")
_preserve_version: Any = torch.autograd.grad_mode._unsafe_preserve_version_counter
_Hooks: Any = import_module("torch._dynamo.hooks").Hooks

# The wrapper that torch.compile returns calls this to learn whether to compile, just before it calls the user's code.
CHOOSE_CALLBACK = _frames, _frames._callback_from_stance.__name__
OPTIMIZER_HOOKS: tuple[dict[int, Function], ...] = (
    _optimizers._global_optimizer_pre_hooks,
    _optimizers._global_optimizer_post_hooks,
)
_AUTOCAST = import_module("torch.amp.autocast_mode")
# Nodes that change the mode in which later nodes run.
MODE_SWITCHES = (_extension._set_grad_enabled, _AUTOCAST._enter_autocast, _AUTOCAST._exit_autocast)
after_backward: Callable[[Callable[[], None]], None] = torch.autograd.Variable._execution_engine.queue_callback
hooks_of: Callable[[torch.Tensor], dict[int, Function] | None] = attrgetter("_backward_hooks")


def stance() -> Any:
    """An object that each call of `set_stance` replaces."""
    return _frames._stance


def backend_of(callback: object) -> Function:
    return _innermost(callback)


def callback_for(backend: Function) -> object:
    """What makes the compiler capture graphs and hand them to this backend."""
    return _convert_frame.catch_errors_wrapper(_convert_frame.convert_frame(backend, _Hooks()), _Hooks())


def name_of_backend(backend: object) -> str:
    return str(getattr(backend, "compiler_name", None) or getattr(backend, "__name__", type(backend).__name__))


def eager_randomness(backend: object) -> AbstractContextManager[object]:
    """While compiling, makes Inductor draw the random numbers that eager code would."""
    if "inductor" not in name_of_backend(backend) and "torch._inductor.config" not in sys.modules:
        return nullcontext()
    patched: AbstractContextManager[object] = import_module("torch._inductor.config").patch(fallback_random=True)
    return patched


@contextmanager
def own_saved_tensors() -> Iterator[None]:
    """Keep what autograd saves from the program's hooks. A checkpoint counts them, and would count ours too."""
    innermost = getattr(_extension._autograd, "_top_saved_tensors_default_hooks", None)
    has_hooks = innermost is None or innermost(True) is not None
    with torch.autograd.graph.saved_tensors_hooks(torch.Tensor.detach, lambda x: x) if has_hooks else nullcontext():
        yield


@contextmanager
def versions_kept(natives: Iterable[torch.Tensor]) -> Iterator[None]:
    """Afterwards autograd does not know of the block's writes to these tensors."""
    with ExitStack() as undo:
        for native in natives:
            if not native.is_inference():
                undo.enter_context(_preserve_version(native))
        yield


def is_transformed() -> bool:
    """Whether vmap, grad or the like is active, so that tensors are wrappers that cannot be copied."""
    return _extension._functorch.peek_interpreter_stack() is not None


class CompiledWrapper:
    """A running call of the wrapper that torch.compile returned, seen through its frame.

    Wrappers may be older than our patches, and are held by the program, so the frame is the only way to reach them all.
    """

    def __init__(self, frame: FrameType) -> None:
        self._frame, self._variables = frame, dict(frame.f_locals)
        self.function: Function = self._variables["fn"]

    def divert_once(self, replacement: Function) -> None:
        """Have this call go to `replacement` in place of the user's function."""

        def once(*args: Any, **kwargs: Any) -> Any:
            self._set_function(self.function)
            del self._frame
            return replacement(*args, **kwargs)

        self._set_function(once)

    def _set_function(self, function: Function) -> None:
        self._frame.f_locals["fn"] = function
        if sys.version_info < (3, 13):  # as a debugger must, until f_locals wrote through
            ctypes.pythonapi.PyFrame_LocalsToFast(ctypes.py_object(self._frame), ctypes.c_int(0))

    def copy(self, function: Function) -> Function:
        """A wrapper with the same settings, around `function`."""
        code, variables = self._frame.f_code, {**self._variables, "fn": function}
        cells = tuple(CellType(variables[name]) if name in variables else CellType() for name in code.co_freevars)
        return FunctionType(code, self._frame.f_globals, closure=cells)
