"""Runs each call of compiled code twice: compiled, in a side run that is then undone, and eagerly for the program."""

import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from textwrap import shorten
from types import FrameType, MethodType
from typing import Any, TextIO

import numpy as np
import torch

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.compiled.bisection import Parting, bisect
from tfdbg_cli.runtimes.compiled.faults import add_fault, nonfinite_when_compiled
from tfdbg_cli.runtimes.compiled.graph import COMPILED_CODE, CapturedGraph, Outcome, active_listener
from tfdbg_cli.runtimes.patching import Function, patch, patch_function
from tfdbg_cli.runtimes.torch.capture.names import named_tensors
from tfdbg_cli.runtimes.torch.capture.values import to_value
from tfdbg_cli.runtimes.torch.compiled import internals
from tfdbg_cli.runtimes.torch.compiled.backend import NotingBackend, noting_calls
from tfdbg_cli.runtimes.torch.compiled.fx_graph import FxGraph
from tfdbg_cli.runtimes.torch.compiled.snapshot import Snapshot, randomness_restored
from tfdbg_cli.runtimes.torch.hooks.mode import mode_suspended
from tfdbg_cli.runtimes.torch.internals import PatchPoint, is_tracing, next_sequence_number, sequence_number_of
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.source import ResolvedStack, is_own_file
from tfdbg_cli.trace.values import Value, all_finite, widened

_RAN_TWICE = "Code under torch.compile ran twice: compiled, to be checked, and then eagerly for the program."
_ONLY_EAGER = "The NaN is in the eager result, which the program got. The compiled code gave none."


class _Thread(threading.local):
    callback_for: Callable[[object], object] | None = None  # set during a side run
    in_call = False  # the side run of an outer call covers the compiled code inside it


_thread = _Thread()


def run_compiled_code_too(
    undo: ExitStack, tracer_of: Callable[[], ThreadTracer | None], patched: Sequence[PatchPoint]
) -> None:
    """Until `undo` closes, give each compiled call a side run. The compiler's stance must be `force_eager` already.

    `patched` lists our own patches on torch, which a side run lifts so that the compiler captures what it would alone.
    """
    ours = internals.stance()

    def divert(tracer: ThreadTracer, frame: FrameType, callback: object) -> None:
        wrapper = internals.CompiledWrapper(frame)
        wrapper.divert_once(CompiledCall(tracer, wrapper, internals.backend_of(callback), patched).run)

    def choosing(original: Function) -> Function:
        def choose(callback: object) -> object:
            if callback in (None, False):  # the wrapper of torch.compiler.disable, or the like
                return callback if _thread.callback_for else original(callback)
            if _thread.callback_for:
                return _thread.callback_for(callback)
            tracer = tracer_of()
            if tracer and internals.stance() is ours and _wants_side_run(tracer):
                tracer.safely(divert, tracer, sys._getframe(1), callback)
            return original(callback)

        return choose

    patch_function(undo, *internals.CHOOSE_CALLBACK, choosing)


def _wants_side_run(tracer: ThreadTracer) -> bool:
    # Inside a backward pass, a checkpoint is repeating a call that has been checked.
    is_first = not (_thread.in_call or tracer.backward_depth or is_tracing())
    return is_first and (tracer.builder.watching or active_listener() is not None)


class CompiledCall:
    """One call of compiled code. Its compiled backward pass runs when the program's own has."""

    def __init__(
        self, tracer: ThreadTracer, wrapper: internals.CompiledWrapper, backend: Function, patched: Sequence[PatchPoint]
    ) -> None:
        self._tracer, self._patched, self._listener = tracer, patched, active_listener()
        self._function, self._compiled = wrapper.function, wrapper.copy(_without_our_patch(wrapper.function))
        self._compiler = f"torch.compile ({internals.name_of_backend(backend)})"
        self._site = tuple(capture_stack().frames())
        self._label = _label_of(wrapper.function)
        self._graphs: list[FxGraph] = []
        self._outputs: dict[str, torch.Tensor] = {}  # the side run's, with their autograd graph
        self._values: dict[str, Value] = {}  # of its outputs, and of the tensors that it wrote to
        self._written: dict[str, torch.Tensor] = {}  # the program's tensors that it wrote to
        self._differentiated: dict[str, torch.Tensor] = {}  # those that a backward pass inside it gave a gradient
        self._leaves: list[torch.Tensor] | None = None
        self._cotangents: dict[str, torch.Tensor] = {}

    def run(self, *args: Any, **kwargs: Any) -> Any:
        problem = self._aside(partial(self._side_run, args, kwargs))
        _thread.in_call = True
        try:
            result = self._function(*args, **kwargs)
        finally:
            _thread.in_call = False
        # If the eager call raised too, the error was the program's own.
        self._explain(problem or self._aside(partial(self._compare, dict(named_tensors("output", result)))))
        return result

    def _aside(self, action: Callable[[], None]) -> Unseen | None:
        """Do some of our work, hidden from the tracer. If it fails, returns what went unchecked for that."""
        try:
            with mode_suspended(self._tracer), randomness_restored():
                action()
        except Unsupported as error:
            return Unseen(COMPILED_CODE, f"{self._label} ran only eagerly, and not compiled: {error}.")
        except Exception as error:
            reason = f"{self._label} runs eagerly, but not compiled: {shorten(describe_exception(error), 300)}"
            return Unseen(COMPILED_CODE, reason, cut_short=True)
        return None

    def _explain(self, unseen: Unseen | None) -> None:
        if unseen:
            self._tracer.builder.run.missed(unseen)
            if self._listener:
                self._listener.missed(unseen)

    def _side_run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        if internals.is_transformed():
            raise Unsupported("it was called inside a function transform")
        first_node, detached = next_sequence_number(), dict[int, torch.Tensor]()
        args, kwargs = _cut_off(args, detached), _cut_off(kwargs, detached)
        snapshot = Snapshot([("", self._function), ("input", args), ("", kwargs)])
        try:
            with internals.versions_kept(snapshot.natives), self._compiler_on(), noting_calls() as calls:
                self._outputs = dict(named_tensors("output", self._compiled(*args, **kwargs)))
            stand_ins = set(map(id, detached.values()))
            self._written = {name: native for name, native in snapshot.changed() if id(native) not in stand_ins}
            self._differentiated = dict(snapshot.differentiated())
            self._values = {name: to_value(native) for name, native in self._effects(self._outputs).items()}
        finally:
            snapshot.restore()
            torch.clear_autocast_cache()
        self._graphs = [FxGraph(call, self._tracer.builder.runtime, self._label, self._site) for call in calls]
        self._leaves = _leaves_of(list(self._outputs.values()), first_node)

    @contextmanager
    def _compiler_on(self) -> Iterator[None]:
        def callback_for(callback: object) -> object:
            return internals.callback_for(NotingBackend(internals.backend_of(callback), self._listener is not None))

        with ExitStack() as undo:
            _lift_patches(undo, self._patched)
            for name in ("stdout", "stderr"):
                patch(undo, sys, name, _Muted(getattr(sys, name)))
            undo.enter_context(internals.own_saved_tensors())
            undo.callback(setattr, _thread, "callback_for", None)
            _thread.callback_for = callback_for
            yield

    def _effects(self, outputs: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        gradients = {f"{name}.grad": native.grad for name, native in self._differentiated.items()}
        return {**outputs, **self._written, **{name: grad for name, grad in gradients.items() if grad is not None}}

    def _compare(self, outputs: Mapping[str, torch.Tensor]) -> None:
        natives, run = self._effects(outputs), self._tracer.builder.run
        run.notice(_RAN_TWICE)
        outcomes = [
            Outcome(name, to_value(natives[name]), value) for name, value in self._values.items() if name in natives
        ]
        self._values, self._written, self._differentiated = {}, {}, {}
        if self._listener:
            for graph in self._graphs:
                self._listener.called(graph)
            if self._graphs:
                self._listener.called(_WholeCall(self._graphs[0], self._call_node(), outcomes))
        elif any(_holds_nan(outcome.eager) for outcome in outcomes):  # the trace explains that one better
            if all(all_finite(outcome.compiled) for outcome in outcomes):
                run.notice(_ONLY_EAGER)
        elif wrong := nonfinite_when_compiled(outcomes):
            self._report(self._bisected(False) or self._bisected(True) or self._as_captured(wrong[0]))
        elif any(graph.gave_nan for graph in self._graphs) and (parting := self._bisected(False)):
            self._report(parting)  # it left a graph, and became a Python number or an index
        else:
            self._await_backward(outputs)

    def _call_node(self) -> Node:
        return Node(self._label, "torch.compile", stack=ResolvedStack(self._site))

    def _bisected(self, backward: bool) -> Parting | None:
        differentiated = [graph for graph in reversed(self._graphs) if graph.was_differentiated]
        for graph in differentiated if backward else self._graphs:
            outcomes = graph.outcomes(backward)
            is_eager_sound = not (backward and any(not all_finite(outcome.eager) for outcome in outcomes))
            if is_eager_sound and (wrong := nonfinite_when_compiled(outcomes)):
                return bisect(graph, wrong[0], nonfinite_when_compiled)
        return None

    def _as_captured(self, seen: Outcome) -> Parting:
        """The backend did as it was told, so the captured graph differs from the Python code that runs eagerly."""
        for graph in self._graphs:
            if found := graph.first_nan():
                node, value = found
                return Parting(node, graph.operands(node), Outcome(node.name, value, value), is_placed=True)
        return Parting(self._call_node(), (), seen, is_placed=False)

    def _report(self, parting: Parting) -> None:
        self._tracer.backlog.close()
        fault = add_fault(self._tracer.builder.run, parting, self._compiler)
        self._tracer.results.use_compiled(fault)

    def _await_backward(self, outputs: Mapping[str, torch.Tensor]) -> None:
        for name, output in outputs.items():
            if output.grad_fn and name in self._outputs and self._outputs[name].grad_fn:
                output.register_hook(partial(self._note_cotangent, name))

    def _note_cotangent(self, name: str, gradient: torch.Tensor | None) -> None:
        tracer = self._tracer
        if gradient is not None and self._outputs and tracer.backward_depth and not tracer.busy:
            if not self._cotangents:
                internals.after_backward(self._finish_backward)
            self._cotangents[name] = gradient

    def _finish_backward(self) -> None:
        self._explain(self._aside(self._side_backward))
        self._outputs, self._cotangents, self._graphs, self._leaves = {}, {}, [], None

    def _side_backward(self) -> None:
        if self._leaves is None:
            raise Unsupported("its backward pass goes on into tensors that are not among its arguments")
        seeds = [gradient.detach() for gradient in self._cotangents.values()]
        if not (self._leaves and all(seed.isfinite().all() for seed in seeds)):
            return
        roots = [self._outputs[name] for name in self._cotangents]
        with _without_hooks(self._leaves):
            gradients: Sequence[torch.Tensor | None] = torch.autograd.grad(
                roots, self._leaves, seeds, allow_unused=True
            )
        is_finite = all(gradient is None or all_finite(to_value(gradient)) for gradient in gradients)
        if not is_finite and (parting := self._bisected(True)):
            self._report(parting)


class _WholeCall(CapturedGraph):
    """A call as one node. Where it differs though its graphs do not, the graphs were captured wrongly."""

    def __init__(self, first: CapturedGraph, node: Node, outcomes: Sequence[Outcome]) -> None:
        self.runtime, self.label, self.compiler = first.runtime, first.label, first.compiler
        self.nodes, self._outcomes, self.is_whole_call = [node], outcomes, True
        self.dtypes = first.dtypes

    def outcomes(self, backward: bool) -> Sequence[Outcome]:
        return () if backward else self._outcomes

    def outcomes_of_first(self, count: int, backward: bool) -> Sequence[Outcome]:
        return ()

    def operands(self, node: Node) -> Sequence[Tensor]:
        return ()


class _Muted:
    """A stream that drops what this thread writes, so that the program's prints appear once."""

    def __init__(self, stream: TextIO) -> None:
        self._stream, self._thread = stream, threading.current_thread()

    def write(self, text: str) -> int:
        is_side_run = threading.current_thread() is self._thread and _thread.callback_for
        return len(text) if is_side_run else self._stream.write(text)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._stream, name)


def _is_ours(function: object) -> bool:
    code = getattr(function, "__code__", None)
    return code is not None and is_own_file(code.co_filename)


def _original(function: Any) -> Any:
    while _is_ours(function) and hasattr(function, "__wrapped__"):
        function = function.__wrapped__
    return function


def _without_our_patch(function: Function) -> Function:
    """`module.compile()` takes the module's call as it finds it, which may be our patch."""
    return MethodType(_original(function.__func__), function.__self__) if isinstance(function, MethodType) else function


def _lift_patches(undo: ExitStack, patched: Sequence[PatchPoint]) -> None:
    for owner, name in patched:
        if _is_ours(current := getattr(owner, name)):
            patch(undo, owner, name, _original(current))
    for hooks in internals.OPTIMIZER_HOOKS:
        # They are replaced, not removed: a light step is replayed while torch is iterating over them.
        ours = {key: hook for key, hook in hooks.items() if _is_ours(hook)}
        hooks.update(dict.fromkeys(ours, lambda *arguments: None))
        undo.callback(hooks.update, ours)


@contextmanager
def _without_hooks(leaves: Sequence[torch.Tensor]) -> Iterator[None]:
    """The program's hooks on its weights must see each gradient once."""
    with ExitStack() as undo:
        for hooks in filter(None, map(internals.hooks_of, leaves)):
            undo.callback(hooks.update, dict(hooks))
            hooks.clear()
        yield


def _label_of(function: Function) -> str:
    wrapped = [
        cell.cell_contents for cell in getattr(function, "__closure__", None) or () if function.__name__ == "inner"
    ]
    target = getattr(function, "__self__", None) or next(iter(wrapped), function)
    return str(getattr(target, "__name__", type(target).__name__))


def _cut_off(item: Any, detached: dict[int, torch.Tensor]) -> Any:
    """The arguments, with a stand-in for each computed tensor, to keep out of the program's autograd graph."""
    if isinstance(item, torch.Tensor) and item.grad_fn:
        if id(item) not in detached:
            with torch.enable_grad():
                detached[id(item)] = item.detach().requires_grad_().clone()
        return detached[id(item)]
    if type(item) in (tuple, list, dict):
        parts = list(item.values() if isinstance(item, dict) else item)
        new = [_cut_off(part, detached) for part in parts]
        if list(map(id, new)) != list(map(id, parts)):
            return dict(zip(item, new, strict=True)) if isinstance(item, dict) else type(item)(new)
    return item


def _leaves_of(outputs: Sequence[torch.Tensor], first_node: int) -> list[torch.Tensor] | None:
    """The leaves that the outputs depend on. None if the way leads through an autograd node older than `first_node`."""
    leaves, pending = [], [output.grad_fn for output in outputs]
    seen = set()
    while pending:
        node: Any = pending.pop()
        if node is None or node in seen:
            continue
        seen.add(node)
        if hasattr(node, "variable"):
            leaves.append(node.variable)
        elif sequence_number_of(node) < first_node:
            return None
        pending += [following for following, _ in node.next_functions]
    return leaves


def _holds_nan(value: Value) -> bool:
    return not all_finite(value) and bool(np.isnan(widened(value)).any())
