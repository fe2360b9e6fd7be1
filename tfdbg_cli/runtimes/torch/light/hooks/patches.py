"""Patches on the parts of torch that the function mode cannot see, or that must be taped as one call."""

import os
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial, wraps
from typing import Any

import torch
from torch.compiler import is_dynamo_compiling
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tfdbg_cli.runtimes.patching import Decorator, Function, SharedPatches, patch, patch_function
from tfdbg_cli.runtimes.torch.hooks import outside, patches
from tfdbg_cli.runtimes.torch.internals import current_autograd_node, is_compiler_loaded
from tfdbg_cli.runtimes.torch.light import internals
from tfdbg_cli.runtimes.torch.light.hooks import scalers
from tfdbg_cli.runtimes.torch.light.hooks.mode import OptimizerCall, TapingMode, listening_mode, thread
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.watcher import MODULE
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.source import is_own_file

ThreadRunner = Callable[[torch.nn.Module, Function, Any, Any], Any]  # given a module, its `__call__` and its arguments

_on_other_threads: list[tuple[int, ThreadRunner]] = []  # with the process that it is for
_ZERO_GRAD = Callee("zero_grad", CallKind.CLEARS_GRADIENTS)
_BACKWARD = Callee("backward", CallKind.BACKWARD)
_CLIP = Callee("clip_grad_norm_", CallKind.SCALES_GRADIENTS)
_APPLY = Callee("apply", CallKind.COMPUTES, is_random=True)


@contextmanager
def hooked(mode: TapingMode, on_other_threads: ThreadRunner | None = None) -> Iterator[None]:
    """Send this thread's calls to the mode's watcher. `on_other_threads` runs the module calls of any other."""
    with _patches.applied(), ExitStack() as undo:
        if on_other_threads:
            _on_other_threads.append(runner := (os.getpid(), on_other_threads))
            undo.callback(_on_other_threads.remove, runner)
        thread.mode = mode
        mode.lower(0)
        try:
            yield
        finally:
            if mode.update:
                mode.update.abandon()
            mode.lift()
            thread.mode = None


def _install(undo: ExitStack) -> None:
    for owner, name, decorator in _REPLACEMENTS:
        patch_function(undo, owner, name, decorator)
    patch(undo, internals.CUSTOM_FUNCTION, "apply", classmethod(_apply))
    undo.callback(register_module_parameter_registration_hook(_parameter_made).remove)
    # Ours are the outermost hooks. The tracer's stay in place, since a replay may begin while torch is calling them.
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.enter_context(patches.optimizer_hooks.applied())
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    if is_compiler_loaded():
        _hide_from_compiler()


_patches = SharedPatches(_install)


def _hide_from_compiler() -> None:
    """After a graph break, the compiler would take each of our wrappers for a new function of the program's."""
    wrappers = [getattr(owner, name) for owner, name, _ in _REPLACEMENTS]
    for function in (
        *wrappers,
        _apply,
        _before_step,
        _after_step,
        _taped_compiled(print),
        TapingMode.__torch_function__,
    ):
        while hasattr(function, "__code__") and is_own_file(function.__code__.co_filename):
            internals.never_compile(function.__code__)
            function = getattr(function, "__wrapped__", None)
    for function in (listening_mode, TapingMode.is_listening):
        internals.never_compile(function.__code__)


def _calling_module(original: Function) -> Function:
    def call_module(*args: Any, **kwargs: Any) -> Any:
        """The module is left among the arguments, since passing them on as they came is the cheapest call."""
        if is_dynamo_compiling():
            return original(*args, **kwargs)
        mode = thread.mode
        if mode is None:
            if _on_other_threads and _is_new_work():
                return _on_other_threads[-1][1](args[0], original, args[1:], kwargs)
        elif not mode.watcher.inside and mode.is_listening():
            return mode.tape(MODULE, original, args, kwargs, sys._getframe().f_back)
        return original(*args, **kwargs) if kwargs else original(*args)

    return call_module


def _is_new_work() -> bool:
    """Not so in a forked process, or where autograd's own thread runs a checkpoint again."""
    return _on_other_threads[-1][0] == os.getpid() and current_autograd_node() is None


def _taping(callee: Callee) -> Decorator:
    def decorator(original: Function) -> Function:
        def taped(*args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or (mode := listening_mode()) is None:
                return original(*args, **kwargs)
            if callee is _CLIP:  # `model.parameters()` is an iterator, and a replay must find the weights again
                if args and isinstance(args[0], Iterator):
                    args = (list(args[0]), *args[1:])
                elif isinstance(kwargs.get("parameters"), Iterator):
                    kwargs["parameters"] = list(kwargs["parameters"])
            return mode.tape(callee, original, args, kwargs, sys._getframe().f_back)

        return taped

    return decorator


def _apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
    """A custom Function is one call, so that a replay gets its own `backward` too."""
    apply = internals.native_apply.__get__(None, kind)
    if (mode := listening_mode()) is None:
        return apply(*args, **kwargs)
    return mode.tape(_APPLY, apply, args, kwargs, sys._getframe().f_back)


def _compiling(original: Function) -> Function:
    def compile(model: Any = None, *args: Any, **kwargs: Any) -> Any:
        if model is None:
            return partial(compile, **kwargs)
        compiled = original(model, *args, **kwargs)
        _hide_from_compiler()
        return compiled if compiled is model or isinstance(compiled, torch.nn.Module) else _taped_compiled(compiled)

    return compile


def _taped_compiled(compiled: Function) -> Function:
    callee = Callee(getattr(compiled, "__name__", "compiled"), CallKind.COMPILED)

    @wraps(compiled)
    def call_compiled(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or (mode := listening_mode()) is None:
            return compiled(*args, **kwargs)
        return mode.tape(callee, compiled, args, kwargs, sys._getframe().f_back)

    return call_compiled


def _hidden(original: Function) -> Function:
    """For an export, whose graph must hold nothing of ours."""

    def hidden(*args: Any, **kwargs: Any) -> Any:
        if (mode := thread.mode) is None:
            return original(*args, **kwargs)
        place, was_inside, mode.watcher.inside = mode.lift(), mode.watcher.inside, True
        try:
            return original(*args, **kwargs)
        finally:
            mode.watcher.inside = was_inside
            mode.lower(place)

    return hidden


def _bypassing_mode(original: Function) -> Function:
    """For a method whose calls of torch our mode would only pass on, at a cost that a tiny model feels."""
    count, pop, push = internals.function_mode_count, internals.pop_function_mode, internals.push_function_mode

    def bypassing(*args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() or count() != 1:
            return original(*args, **kwargs)
        if type(top := pop()) is not TapingMode:
            push(top)
            return original(*args, **kwargs)
        try:
            return original(*args, **kwargs)
        finally:
            push(top)

    return bypassing


def _module_init(original: Callable[..., None]) -> Callable[..., None]:
    def initialise(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if not is_dynamo_compiling() and (mode := listening_mode()):
            mode.watcher.tracer.sites.note_constructors(type(module))
        original(module, *args, **kwargs)

    return initialise


def _parameter_made(module: torch.nn.Module, name: str, parameter: torch.Tensor) -> None:
    if not is_dynamo_compiling() and (mode := listening_mode()):
        mode.watcher.tracer.model_made()
        mode.safely(mode.watcher.runs.release_models)


def _noting_optimizer(original: Function) -> Function:
    def changed(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        if mode := listening_mode():
            mode.safely(mode.watcher.updates.optimizer_seen, optimizer)
        return result

    return changed


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if is_dynamo_compiling() or (mode := listening_mode()) is None or mode.update:
        return None
    call = OptimizerCall(mode, optimizer, sys._getframe(1))
    with_closure = patches.wrap_closure(args, kwargs, call.as_closure)
    call.begin(has_closure=with_closure is not None)
    return with_closure


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not is_dynamo_compiling() and (mode := thread.mode) and mode.update and mode.update.frame is sys._getframe(1):
        mode.update.end()


def _untraced_tracer() -> ThreadTracer | None:
    """A replay must know which data came from a checkpoint or a loader. While the tracer is on, it notes that."""
    mode = listening_mode()
    return None if mode is None or mode.watcher.runs.full.is_on else mode.watcher.tracer


_REPLACEMENTS: list[patches.Replacement] = [
    (*internals.MODULE_DUNDER_CALL, _calling_module),
    (torch.nn.Module, "__init__", _module_init),
    (torch.set_grad_enabled, "__init__", _bypassing_mode),
    (torch.profiler.record_function, "__enter__", _bypassing_mode),  # around every update and every loaded batch
    (torch.profiler.record_function, "__exit__", _bypassing_mode),
    (torch.Tensor, "backward", _taping(_BACKWARD)),  # the mode would see it too, but by a slower way
    (torch.nn.Module, "zero_grad", _taping(_ZERO_GRAD)),
    (torch.optim.Optimizer, "zero_grad", _taping(_ZERO_GRAD)),
    (torch.optim.Optimizer, "add_param_group", _noting_optimizer),
    (torch.optim.Optimizer, "load_state_dict", _noting_optimizer),
    (torch.nn.utils, "clip_grad_norm_", _taping(_CLIP)),
    (torch.jit.ScriptFunction, "__call__", _taping(_APPLY)),
    (torch, "compile", _compiling),
    (torch.export, "export", _hidden),
    *scalers.REPLACEMENTS,
    *outside.replacements(_untraced_tracer),
]
