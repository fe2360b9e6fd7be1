"""Patches on torch that tell a thread's tracer what the dispatcher cannot. They last while any thread is `hooked`."""

import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.compiled.graph import COMPILED_CODE
from tfdbg_cli.runtimes.patching import Decorator, Function, SharedPatches, decorated, patch, patch_function
from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.hooks import outside
from tfdbg_cli.runtimes.torch.hooks.mode import TracingMode, mode_suspended, unseen_inside
from tfdbg_cli.runtimes.torch.internals import caller_of_module, is_tracing
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.torch.training.untraced_step import op_names, try_untraced_step

Replacement = tuple[object, str, Decorator]  # an owner, the name of its function, and the decorator for that
ModuleRunner = Callable[[torch.nn.Module, Any, Any], Any]


class _Thread(threading.local):
    tracer: ThreadTracer | None = None
    mode: TracingMode  # the tracer's


thread = _Thread()
_on_other_threads: list[ModuleRunner] = []
_forked = False


def _in_child() -> None:
    global _forked
    _forked |= _patches.users > 0
    if thread.tracer:
        thread.tracer.set_busy(True)


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_in_child)


def forget_fork() -> None:
    """Let this process be watched afresh, though a watched one forked it."""
    global _forked
    _forked = False


def is_forked() -> bool:
    """Whether this process is a child of a watched one, such as a DataLoader's worker."""
    return _forked


@contextmanager
def hooked(mode: TracingMode, on_other_threads: ModuleRunner | None = None) -> Iterator[None]:
    """Send this thread's events to the mode's tracer. `on_other_threads` runs the module calls of any other."""
    with _patches.applied(), ExitStack() as undo:
        if on_other_threads:
            _on_other_threads.append(on_other_threads)
            undo.callback(_on_other_threads.remove, on_other_threads)
        thread.tracer, thread.mode = mode.tracer, mode
        undo.callback(vars(thread).clear)
        if mode.tracer.in_script:
            for replacement in _SCRIPT_REPLACEMENTS:
                patch_function(undo, *replacement)
        yield


def _tracer() -> ThreadTracer | None:
    tracer = thread.tracer
    return None if tracer is None or tracer.busy else tracer


_hook_for = lru_cache(maxsize=64)(decorated)  # a wrapped module is patched around each call


def _install(undo: ExitStack) -> None:
    for owner, name, decorator in _REPLACEMENTS:
        patch(undo, owner, name, _hook_for(getattr(owner, name), decorator))
    undo.enter_context(optimizer_hooks.applied())
    if internals.is_compiler_loaded() and not internals.is_compiler_forced_eager():
        _stop_compiling()


def _hook_optimizers(undo: ExitStack) -> None:
    undo.callback(register_optimizer_step_pre_hook(_before_step).remove)
    undo.callback(register_optimizer_step_post_hook(_after_step).remove)


_patches = SharedPatches(_install)
optimizer_hooks = SharedPatches(_hook_optimizers)


def _stop_compiling() -> None:
    """Give the program the eager result of compiled code, and run the compiled code on the side."""
    # Otherwise the compiler would meet our dispatch mode, give up, and leave that code eager even after we have gone.
    _patches.undo.enter_context(torch.compiler.set_stance("force_eager"))
    try:
        from tfdbg_cli.runtimes.torch.compiled.calls import run_compiled_code_too  # it imports the compiler
    except (AttributeError, ImportError) as error:
        report_unseen(
            Unseen(COMPILED_CODE, f"With torch {torch.__version__}, compiled code runs only eagerly: {error}")
        )
        return
    patched = [(owner, name) for owner, name, _ in (*_REPLACEMENTS, *_SCRIPT_REPLACEMENTS)]
    run_compiled_code_too(_patches.undo, _tracer, patched)


def _with_compiler(original: Function) -> Function:
    """Run unwatched and with the compiler on. An export, for one, gives a wrong result without the compiler."""

    def unwatched(*args: Any, **kwargs: Any) -> Any:
        if (tracer := _tracer()) is None:
            return original(*args, **kwargs)
        with mode_suspended(tracer), torch.compiler.set_stance("default"):
            return original(*args, **kwargs)

    return unwatched


def _compiling(original: Function) -> Function:
    def compile(*args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1).f_globals.get("__name__", "")
        if args and caller.startswith(internals.HIGHER_ORDER_MODULES):
            # These compile their functions to find the weights in them, which otherwise would get no gradients.
            return _with_compiler(original(*args, **kwargs))
        if (tracer := _tracer()) and not internals.is_compiler_forced_eager():
            with mode_suspended(tracer):
                _stop_compiling()
        return original(*args, **kwargs)

    return compile


def _higher_order(original: Function) -> Function:
    def call(op: Any, /, *args: Any, **kwargs: Any) -> Any:
        if (tracer := thread.tracer) is None or not type(op).__module__.startswith(internals.HIGHER_ORDER_MODULES):
            return original(op, *args, **kwargs)
        if not is_tracing():
            tracer.builder.run.missed(unseen_inside(op.__name__))
        with mode_suspended(tracer):
            return original(op, *args, **kwargs)

    return call


def _calling_module(original: Function) -> Function:
    def call_module(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_dynamo_compiling():  # a strict export reads this function, and cannot follow the rest
            return original(module, *args, **kwargs)
        tracer = thread.tracer
        if tracer is None and _on_other_threads and not _forked:
            return _on_other_threads[-1](module, args, kwargs)
        if tracer is None or tracer.busy or is_tracing():
            return original(module, *args, **kwargs)
        calls, results = thread.mode.module_calls, []
        calls.enter(module, args, kwargs, caller_of_module(sys._getframe(1)))
        try:
            results.append(original(module, *args, **kwargs))
            return results[0]
        except Exception as error:
            tracer.safely(tracer.blame.module_raised, error)
            raise
        finally:
            calls.leave(results)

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
        if (tracer := _tracer()) and not ((repeats := thread.mode.repeats) and repeats.read_out(native)):
            tracer.safely(tracer.read_out, native)
        return original(native, *args, **kwargs)

    return read_out


def _trying_untraced(original: Callable[..., None]) -> Callable[..., None]:
    def update(*args: Any, **kwargs: Any) -> None:
        tracer = _tracer()
        if tracer and tracer.needs_only_faults() and try_untraced_step(original, args, kwargs):
            tracer.safely(tracer.backlog.put_off, tracer.operands.note_untraced_update, *args[0])
            tracer.sites.note_untraced(type(tracer.optimizer_step.optimizer), partial(op_names, original, args, kwargs))
        else:
            original(*args, **kwargs)

    return update


def _noting(note: Callable[[ThreadTracer, Any], None]) -> Decorator:
    """A decorator that calls `note` with the tracer and the method's `self`, and then the method."""

    def replacement(original: Function) -> Function:
        def noted(*args: Any, **kwargs: Any) -> Any:
            if tracer := _tracer():
                note(tracer, args[0] if args else None)
            return original(*args, **kwargs)

        return noted

    return replacement


def _note_weight(tracer: ThreadTracer, module: torch.nn.Module) -> None:
    tracer.model_made()


def _note_optimizer(tracer: ThreadTracer, optimizer: torch.optim.Optimizer) -> None:
    tracer.safely(tracer.reporter.optimizer_seen, optimizer)


def _note_scaler(tracer: ThreadTracer, scaler: torch.amp.GradScaler) -> None:
    if scaler.is_enabled():
        tracer.results.note_loss_scaler()
        tracer.figures.scaler_seen(scaler)


def _loading_state(original: Function) -> Function:
    def load_state_dict(optimizer: torch.optim.Optimizer, /, *args: Any, **kwargs: Any) -> Any:
        result = original(optimizer, *args, **kwargs)
        if tracer := _tracer():
            _note_optimizer(tracer, optimizer)
        return result

    return load_state_dict


def _before_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> tuple[Any, Any] | None:
    if torch.compiler.is_dynamo_compiling() or (tracer := _tracer()) is None:
        return None
    with_closure = wrap_closure(args, kwargs, tracer.optimizer_step.as_closure)
    tracer.safely(tracer.optimizer_starts, optimizer, with_closure is not None)
    return with_closure


def wrap_closure(args: Any, kwargs: Any, wrap: Decorator) -> tuple[Any, Any] | None:
    """The arguments of an optimizer's `step`, with its closure wrapped. None if it has no closure."""
    if callable(kwargs.get("closure")):
        return args, {**kwargs, "closure": wrap(kwargs["closure"])}
    if len(args) > 1 and callable(args[1]):
        return (args[0], wrap(args[1]), *args[2:]), kwargs
    return None


def _after_step(optimizer: torch.optim.Optimizer, args: Any, kwargs: Any) -> None:
    if not torch.compiler.is_dynamo_compiling() and (tracer := _tracer()):
        tracer.optimizer_ends()


_REPLACEMENTS: list[Replacement] = [
    (*internals.MODULE_CALL, _calling_module),
    (*internals.RUN_BACKWARD, _run_backward),
    (torch.Tensor, "tolist", _reading_out),
    (torch.Tensor, "numpy", _reading_out),
    (*internals.TENSOR_TO_TEXT, _reading_out),
    (torch.amp.GradScaler, "scale", _noting(_note_scaler)),
    (torch, "compile", _compiling),
    (*internals.HIGHER_ORDER_CALL, _higher_order),
    (torch.export, "export", _with_compiler),
    *((*update, _trying_untraced) for update in internals.SINGLE_TENSOR_UPDATES),
]
# Only a script's runs depend on these.
_SCRIPT_REPLACEMENTS: list[Replacement] = [
    (torch.nn.Module, "register_parameter", _noting(_note_weight)),
    (torch.nn.Module, "__init__", _module_init),
    (torch.optim.Optimizer, "add_param_group", _noting(_note_optimizer)),
    (torch.optim.Optimizer, "load_state_dict", _loading_state),
    *outside.replacements(_tracer),
]
