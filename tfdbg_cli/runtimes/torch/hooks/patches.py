"""The hooks on torch that tell a thread's Watch what the dispatcher cannot. They last as long as any Watch does."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tfdbg_cli.runtimes.patching import Decorator, Function, SharedPatches, decorated, patch, patch_function
from tfdbg_cli.runtimes.torch.capture.names import is_tracing
from tfdbg_cli.runtimes.torch.hooks.mode import HIGHER_ORDER_NOTICE, out_of_the_way
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.torch.training.untraced_step import OPTIMIZERS, try_untraced_step

COMPILE_NOTICE = "Code under torch.compile runs eagerly while it is watched, and compiles again afterwards."

_HIGHER_ORDER_MODULES = ("torch._higher_order_ops.", "torch.nn.attention.flex_attention")

Replacement = tuple[Any, str, Decorator]  # an owner, a name, and what becomes of that function
ModuleCall = Callable[[torch.nn.Module, Any, Any], Any]


class _Thread(threading.local):
    tracer: ThreadTracer | None = None


thread = _Thread()
_on_other_threads: list[ModuleCall] = []
_forked = False


def _in_child() -> None:
    global _forked
    _forked |= _patches.users > 0
    if thread.tracer:
        thread.tracer.busy = True


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def is_forked() -> bool:
    """Whether this process is a child of a watched one, such as a DataLoader's worker."""
    return _forked


@contextmanager
def hooked(tracer: ThreadTracer, on_other_threads: ModuleCall | None = None) -> Iterator[None]:
    with _patches.applied(), ExitStack() as undo:
        if on_other_threads:
            _on_other_threads.append(on_other_threads)
            undo.callback(_on_other_threads.remove, on_other_threads)
        thread.tracer = tracer
        undo.callback(setattr, thread, "tracer", None)
        for replacement in _SCRIPT_REPLACEMENTS if tracer.in_script else ():
            patch_function(undo, *replacement)
        yield


def _tracer() -> ThreadTracer | None:
    tracer = thread.tracer
    return None if tracer is None or tracer.busy else tracer


_hook_for = lru_cache(maxsize=64)(decorated)  # a wrapped module is patched around each call


def _install(undo: ExitStack) -> None:
    for owner, name, decorator in _REPLACEMENTS:
        patch(undo, owner, name, _hook_for(getattr(owner, name), decorator))
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)
    if "torch._dynamo" in sys.modules:
        _stop_compiling()


_patches = SharedPatches(_install)


def _stop_compiling() -> None:
    # Left alone, compiled code would give up under a dispatch mode, and stay eager for good.
    _patches.undo.enter_context(torch.compiler.set_stance("force_eager"))


def _with_compiler(original: Function) -> Function:
    """For what needs the compiler in order to be right, such as an export."""

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        if (tracer := _tracer()) is None:
            return original(*args, **kwargs)
        with out_of_the_way(tracer), torch.compiler.set_stance("default"):
            return original(*args, **kwargs)

    return unwatched


def _compiling(original: Function) -> Function:
    def compile(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if args and caller.startswith(_HIGHER_ORDER_MODULES):
            # These compile their functions to find the weights in them, which otherwise would get no gradients.
            return _with_compiler(original(*args, **kwargs))
        if tracer := _tracer():
            _note_compile(tracer)
        return original(*args, **kwargs)

    return compile


def _higher_order(original: Function) -> Function:
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := thread.tracer) is None or not type(op).__module__.startswith(_HIGHER_ORDER_MODULES):
            return original(op, *args, **kwargs)
        if not is_tracing():
            tracer.builder.run.notice(HIGHER_ORDER_NOTICE.format(op.__name__))
        with out_of_the_way(tracer):
            return original(op, *args, **kwargs)

    return call


def _call_impl(original: Function) -> Function:
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a strict export reads this function, and cannot follow the rest
            return original(module, *args, **kwargs)
        tracer = thread.tracer
        if tracer is None and _on_other_threads and not _forked:
            return _on_other_threads[-1](module, args, kwargs)
        if tracer is None or tracer.busy or is_tracing():
            return original(module, *args, **kwargs)
        if type(module).__name__ == "OptimizedModule":
            tracer.builder.run.notice(COMPILE_NOTICE)
        return tracer.call_module(original, module, args, kwargs)

    return call_module


def _module_init(original: Callable[..., None]) -> Callable[..., None]:
    def initialise(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
        if tracer := _tracer():
            tracer.sites.note_constructors(type(module))
        original(module, *args, **kwargs)

    return initialise


def _run_backward(original: Function) -> Function:
    def run_backward(roots: Any, *args: Any, **kwargs: Any) -> Any:
        tracer = _tracer()
        if tracer is None:
            return original(roots, *args, **kwargs)
        _, _, creates_graph, inputs = args[:4]
        with tracer.backward_pass(roots, creates_graph):
            gradients = original(roots, *args, **kwargs)
        if gradients:
            tracer.safely(tracer.gradients_returned, inputs, gradients)
        return gradients

    return run_backward


def _reading_out(original: Function) -> Function:
    def read_out(native: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        if tracer := _tracer():
            tracer.safely(tracer.read_out, native)
        return original(native, *args, **kwargs)

    return read_out


def _rehearsing(original: Callable[..., None]) -> Callable[..., None]:
    def update(*args: Any, **kwargs: Any) -> None:
        tracer = _tracer()
        if tracer and tracer.needs_only_faults() and try_untraced_step(original, args, kwargs):
            tracer.safely(tracer.operands.updated_unseen, args[0])
        else:
            original(*args, **kwargs)

    return update


def _noting(note: Callable[[ThreadTracer, Any], None]) -> Decorator:
    def replacement(original: Function) -> Function:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if tracer := _tracer():
                note(tracer, args[0] if args else None)
            return original(*args, **kwargs)

        return noted

    return replacement


def _note_weight(tracer: ThreadTracer, module: Any) -> None:
    tracer.has_models = True


def _note_optimizer(tracer: ThreadTracer, optimizer: Any) -> None:
    tracer.steps.trains = True


def _note_scaler(tracer: ThreadTracer, scaler: Any) -> None:
    tracer.results.scales_loss |= scaler.is_enabled()


def _note_compile(tracer: ThreadTracer) -> None:
    if COMPILE_NOTICE not in tracer.notices:
        tracer.notices.append(COMPILE_NOTICE)
        tracer.builder.run.notice(COMPILE_NOTICE)
    if "torch._dynamo" not in sys.modules or torch._dynamo.eval_frame._stance.stance != "force_eager":
        _stop_compiling()


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    tracer = _tracer()
    if tracer is None:
        return None
    tracer.safely(tracer.optimizer_starts, optimizer)
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": _as_closure(tracer, kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], _as_closure(tracer, args[1]), *args[2:]), kwargs
    return None


def _as_closure(tracer: ThreadTracer, closure: Function) -> Function:
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        was_in_closure, tracer.in_closure = tracer.in_closure, True
        try:
            return closure(*args, **kwargs)
        finally:
            tracer.in_closure = was_in_closure

    return evaluate


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if tracer := _tracer():
        tracer.optimizer_ends()


_REPLACEMENTS: list[Replacement] = [
    (torch.nn.Module, "_call_impl", _call_impl),
    (torch.autograd, "_engine_run_backward", _run_backward),
    (torch.Tensor, "tolist", _reading_out),
    (torch.Tensor, "numpy", _reading_out),
    (torch._tensor_str, "_str", _reading_out),
    (torch.amp.GradScaler, "scale", _noting(_note_scaler)),
    (torch, "compile", _compiling),
    (torch._ops.HigherOrderOperator, "__call__", _higher_order),
    (torch.export, "export", _with_compiler),
    *((sys.modules[f"torch.optim.{name}"], f"_single_tensor_{name}", _rehearsing) for name in OPTIMIZERS),
]
# Only a script's runs depend on these.
_SCRIPT_REPLACEMENTS: list[Replacement] = [
    (torch.nn.Module, "register_parameter", _noting(_note_weight)),
    (torch.nn.Module, "__init__", _module_init),
    (torch.optim.Optimizer, "add_param_group", _noting(_note_optimizer)),
]
