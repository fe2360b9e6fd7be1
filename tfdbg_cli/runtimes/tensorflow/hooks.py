"""The places where TensorFlow is patched. A patch lasts while any thread is watched, and leaves other threads alone."""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from typing import Any

import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager import backprop, context, core, execute, imperative_grad
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import ops
from tensorflow.python.ops import gradients_util

from tfdbg_cli.runtimes.patching import Function, SharedPatches, patch
from tfdbg_cli.runtimes.tensorflow.eager.tracer import ThreadTracer
from tfdbg_cli.runtimes.tensorflow.graph.graphs import Graphs, unoptimized

_UNWATCHED_THREAD = "Eager ops on other threads run unwatched. Wrap the function that the thread runs."
_PARTIAL_RUN = "Session.partial_run runs unwatched."
# Functions that TensorFlow makes for its own ends, which are no step of the program.
_HOUSEKEEPING = (b"__inference_initialize_variables", b"__inference__traced_save", b"__inference__traced_restore")


@dataclass(frozen=True)
class Watch:
    graphs: Graphs | None = None
    eager: ThreadTracer | None = None


_NOTHING = Watch()


class _Thread(threading.local):
    watch: Watch | None = None  # None leaves it to the watch on the whole program
    function: Any = None  # that is about to be called
    is_callable_runner = False


_thread = _Thread()
_whole_program: list[Graphs] = []


def current_watch() -> Watch:
    if _thread.watch:
        return _thread.watch
    # TensorFlow's own threads run Python for tf.data and py_function, while the program waits for them.
    is_pythons = _whole_program and not isinstance(threading.current_thread(), threading._DummyThread)
    return Watch(_whole_program[-1]) if is_pythons else _NOTHING


@contextmanager
def watching(watch: Watch, every_thread: bool = False) -> Iterator[None]:
    with _patches.applied():
        previous, _thread.watch = _thread.watch, watch
        if every_thread and watch.graphs:
            _whole_program.append(watch.graphs)
        try:
            yield
        finally:
            _thread.watch = previous
            if every_thread:
                _whole_program.pop()


def unseen(action: Function, *arguments: Any) -> Any:
    """What we do, and what the user types at the prompt, is no part of the program."""
    previous, _thread.watch = _thread.watch, _NOTHING
    try:
        return action(*arguments)
    finally:
        _thread.watch = previous


def make_callable(session: Any, fetches: Any, feed_list: Sequence[Any] | None, accept_options: bool) -> Function:
    """As Session.make_callable, whose own runners bypass `run`."""
    if feed_list is not None and not isinstance(feed_list, list | tuple):
        raise TypeError(f"Argument `feed_list` must be a list or tuple. Received: feed_list={feed_list}")

    def runner(*values: Any, **options: Any) -> Any:
        if options and not (accept_options or feed_list):
            raise TypeError("This callable takes no options: make it with accept_options=True.")
        _thread.is_callable_runner = True
        try:
            return session.run(fetches, dict(zip(feed_list or (), values, strict=False)), **options)
        finally:
            _thread.is_callable_runner = False

    return runner


def _fast_path(original: Function, *arguments: Any) -> Any:
    """Only on the slow path are an op's inputs tensors, and its outputs ours to replace before a tape sees them."""
    if _thread.watch and _thread.watch.eager:
        _thread.watch.eager.naming = arguments[1:3]
        raise core._FallbackException
    if _thread.watch is None and (graphs := current_watch().graphs) and _UNWATCHED_THREAD not in graphs.notices:
        graphs.notices.append(_UNWATCHED_THREAD)
    return original(*arguments)


def _execute(original: Function, handle: Any, device: str, op: Any, inputs: Any, attrs: Any, count: int) -> Any:
    watch = _thread.watch
    if not (watch and watch.eager):
        return original(handle, device, op, inputs, attrs, count)
    _thread.watch = _NOTHING
    try:
        name = op if isinstance(op, str) else op.decode()
        return watch.eager.op(name, inputs, attrs, lambda given: original(handle, device, op, given, attrs, count))
    finally:
        _thread.watch = watch


def _call_flat(original: Function, function: Any, *arguments: Any) -> Any:
    _thread.function = function
    try:
        return original(function, *arguments)
    finally:
        _thread.function = None


def _call_function(original: Function, eager: Any, name: bytes, arguments: Sequence[Any], count: int) -> Any:
    watch, function = current_watch(), _thread.function
    graphs = watch.graphs
    if graphs is None or function is None or function.name != name or name.startswith(_HOUSEKEEPING):
        return unseen(original, eager, name, arguments, count)

    def invoker(given: Sequence[Any]) -> Callable[[bytes, int], Any]:
        def invoke(callee: bytes, outputs: int) -> Any:
            with graphs.call_options():
                return original(eager, callee, list(given), outputs)

        return invoke

    if watch.eager:
        return unseen(watch.eager.function, function, arguments, invoker) or None
    return unseen(graphs.drive, graphs.function_call(function, arguments, invoker(arguments))) or None


class _TaggedAttrs(tuple[Any, ...]):
    """A tape hands an op's attributes to its gradient function, so they can carry the op itself."""

    forward: Any


def _record_gradient(original: Function, op: str, inputs: Any, attrs: Any, outputs: Any) -> None:
    watch = current_watch()
    if watch.graphs and outputs:
        attrs = _TaggedAttrs(attrs or ())
        is_eager = isinstance(outputs[0], ops.EagerTensor)
        attrs.forward = (watch.eager.last_node if watch.eager else None) if is_eager else outputs[0].op
    original(op, inputs, attrs, outputs)


def _differentiate(op: str, attrs: Any, *arguments: Any) -> Any:
    forward, eager = getattr(attrs, "forward", None), current_watch().eager
    gradient = partial(backprop._gradient_function, op, attrs, *arguments)
    if isinstance(forward, tf.Operation):
        with ops.get_default_graph()._original_op(forward):
            return gradient()
    if eager is None:
        return gradient()
    previous, eager.forward = eager.forward, forward
    try:
        return gradient()
    finally:
        eager.forward = previous


def _differentiate_graph(original: Function, scope: str, op: Any, *arguments: Any) -> Any:
    """TensorFlow notes the forward op itself only where both are in one graph, which leaves out loops and calls."""
    with ops.get_default_graph()._original_op(op):
        return original(scope, op, *arguments)


def _take_gradient(original: Function, tape: Any, targets: Any, sources: Any, *arguments: Any, **options: Any) -> Any:
    eager = current_watch().eager
    if not (eager and tf.executing_eagerly()):
        return original(tape, targets, sources, *arguments, **options)
    with eager.differentiating(targets):
        gradients = original(tape, targets, sources, *arguments, **options)
    eager.differentiated(sources, gradients)
    return gradients


def _enter_tape(original: Function, tape: Any) -> Any:
    if (eager := current_watch().eager) and tf.executing_eagerly():
        unseen(eager.tape_opens)
    return original(tape)


def _read(original: Function, tensor: Any) -> Any:
    watch = _thread.watch
    if watch and watch.eager and not _is_asked_by_tensorflow():
        tensor = unseen(watch.eager.read, tensor)
    return original(tensor)


def _is_asked_by_tensorflow() -> bool:
    """It looks at eager tensors to work out shapes."""
    caller = sys._getframe(4)
    return caller.f_code.co_filename.endswith("tensor_util.py") and caller.f_code.co_name == "constant_value"


def _run_session(
    original: Function, session: Any, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None
) -> Any:
    watch = current_watch()
    if watch.graphs is None:
        return original(session, fetches, feed_dict, options, run_metadata)
    if watch.eager:
        unseen(watch.eager.make_way)
    run = partial(watch.graphs.run_session, is_callable_runner=_thread.is_callable_runner)
    return unseen(run, session, original, fetches, feed_dict, options, run_metadata)


def _make_callable(
    original: Function, session: Any, fetches: Any, feed_list: Any = None, accept_options: bool = False
) -> Any:
    own = original(session, fetches, feed_list, accept_options)
    return make_callable(session, fetches, feed_list, accept_options) if current_watch().graphs else own


def _partial_run(original: Function, *arguments: Any, **options: Any) -> Any:
    if current_watch().graphs:
        print(f"tfdbg: {_PARTIAL_RUN}", file=sys.stderr)
    return original(*arguments, **options)


def _make_session(original: Function, session: Any, target: str = "", graph: Any = None, config: Any = None) -> None:
    graphs = current_watch().graphs
    original(session, target, graph, unoptimized(config) if graphs and not graphs.optimize else config)


PATCHED: Sequence[tuple[Any, str, Function]] = (
    (pywrap_tfe, "TFE_Py_FastPathExecute", _fast_path),
    (pywrap_tfe, "TFE_Py_Execute", _execute),
    (AtomicFunction, "call_flat", _call_flat),
    (context.Context, "call_function", _call_function),
    (execute, "record_gradient", _record_gradient),
    (gradients_util, "_MaybeCompile", _differentiate_graph),
    (imperative_grad, "imperative_grad", _take_gradient),
    (backprop.GradientTape, "__enter__", _enter_tape),
    (ops._EagerTensorBase, "_numpy", _read),
    (BaseSession, "run", _run_session),
    (BaseSession, "make_callable", _make_callable),
    (BaseSession, "partial_run_setup", _partial_run),
    (BaseSession, "__init__", _make_session),
)


for _owner, _name, _ in PATCHED:
    getattr(_owner, _name)  # a release that lacks one is refused now, not in the middle of the program's call


def _apply(undo: ExitStack) -> None:
    for owner, name, hook in PATCHED:
        patch(undo, owner, name, _hooked(getattr(owner, name), hook))
    undo.callback(pywrap_tfe.TFE_Py_RegisterGradientFunction, backprop._gradient_function)
    pywrap_tfe.TFE_Py_RegisterGradientFunction(_differentiate)


@lru_cache(maxsize=2 * len(PATCHED))  # a wrapped function is patched around each call
def _hooked(original: Function, hook: Function) -> Function:
    @wraps(original)
    def hooked(*arguments: Any, **options: Any) -> Any:
        return hook(original, *arguments, **options)

    return hooked


_patches = SharedPatches(_apply)
