"""Patches TensorFlow, and passes each intercepted call to the tracers of the thread that made it.

The patches stay in place while any thread is watched. A hook takes the function that it replaces as `original`, and
just calls that on a thread that is not watched.
"""

import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from functools import lru_cache, partial, wraps
from types import FrameType
from typing import Any, TypeVar

import tensorflow as tf

from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.patching import Function, SharedPatches, patch
from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.eager.tracer import ThreadTracer
from tfdbg_cli.runtimes.tensorflow.graph.optimization import unoptimized, without_rewrites
from tfdbg_cli.runtimes.tensorflow.graph.taps import Invoke
from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
from tfdbg_cli.runtimes.tensorflow.health import marks
from tfdbg_cli.runtimes.tensorflow.internals import (
    AtomicFunction,
    Attrs,
    ConfigProto,
    Context,
    EagerTensor,
    Fetched,
    Session,
)
from tfdbg_cli.runtimes.tensorflow.snapshots import variables_may_have_changed
from tfdbg_cli.trace.model import Node

Returned = TypeVar("Returned")

_UNWATCHED_THREAD = "Eager ops on other threads run unwatched. Wrap the function that the thread runs."
# These fetch a batch. They are never traced, and matter only as signs of where an eager step begins.
_ITERATOR_OPS = frozenset({"IteratorGetNext", "IteratorGetNextAsOptional", "OptionalHasValue", "OptionalGetValue"})
_PARTIAL_RUN = "Session.partial_run runs unwatched."


@dataclass(frozen=True)
class Tracers:
    """Where a thread's work is reported. If `eager` is set then so is `graphs`; with neither, it goes unwatched."""

    graphs: GraphTracer | None = None
    eager: ThreadTracer | None = None


_UNWATCHED = Tracers()


class _Thread(threading.local):
    tracers: Tracers | None = None  # if None, the tracer of the whole program is used, where there is one
    function: AtomicFunction | None = None  # the traced function that is about to be called
    is_callable_runner = False


_thread = _Thread()
_whole_program: list[GraphTracer] = []


def current_tracers() -> Tracers:
    if _thread.tracers:
        return _thread.tracers
    # TensorFlow's own threads run Python code for tf.data and py_function. The program is waiting for them, so they
    # must never stop at the prompt.
    is_program_thread = _whole_program and not isinstance(threading.current_thread(), threading._DummyThread)
    return Tracers(_whole_program[-1]) if is_program_thread else _UNWATCHED


@contextmanager
def watching(tracers: Tracers, every_thread: bool = False) -> Iterator[None]:
    """Report this thread to the tracers while the block lasts. `every_thread` adds the graph calls of all others."""
    with _patches.applied():
        previous, _thread.tracers = _thread.tracers, tracers
        if every_thread and tracers.graphs:
            _whole_program.append(tracers.graphs)
        try:
            yield
        finally:
            _thread.tracers = previous
            if every_thread:
                _whole_program.pop()


def unwatched(action: Callable[..., Returned], *arguments: object) -> Returned:
    """Call `action` with this thread unwatched. Our own ops, and those typed at the prompt, are not the program's."""
    previous, _thread.tracers = _thread.tracers, _UNWATCHED
    try:
        return action(*arguments)
    finally:
        _thread.tracers = previous


def make_callable(
    session: Session, fetches: object, feed_list: Sequence[tf.Tensor | str] | None, accept_options: bool
) -> Function:
    """A replacement for `Session.make_callable`. TensorFlow's callables bypass `run`, so we would not see them."""
    if feed_list is not None and not isinstance(feed_list, list | tuple):
        raise TypeError(f"Argument `feed_list` must be a list or tuple. Received: feed_list={feed_list}")

    def runner(*values: object, **options: object) -> object:
        if options and not (accept_options or feed_list):
            raise TypeError("This callable takes no options: make it with accept_options=True.")
        _thread.is_callable_runner = True
        try:
            return session.run(fetches, dict(zip(feed_list or (), values, strict=False)), **options)
        finally:
            _thread.is_callable_runner = False

    return runner


def _fast_path(original: Function, *arguments: object) -> object:
    """Send a watched op down TensorFlow's slow path, which ends in `_execute`.

    Only there have the op's inputs been made into tensors, and only there can we replace its outputs before a tape sees
    them.
    """
    eager = _thread.tracers and _thread.tracers.eager
    if eager and not (arguments[1] in _ITERATOR_OPS and eager.only_feeds_graphs):
        eager.requested_name = arguments[1:3]
        raise internals.FallbackToSlowPath
    if _thread.tracers is None and (graphs := current_tracers().graphs) and _UNWATCHED_THREAD not in graphs.notices:
        graphs.notices.append(_UNWATCHED_THREAD)
        report_unseen(Unseen("eager ops on other threads", _UNWATCHED_THREAD))
    try:
        return original(*arguments)
    finally:
        if arguments[1] not in _ITERATOR_OPS:
            variables_may_have_changed()


def _execute(
    original: Callable[..., list[EagerTensor] | None],
    caller: FrameType,
    context: object,
    device: str,
    op: str | bytes,
    inputs: Sequence[EagerTensor],
    attrs: Attrs,
    count: int,
) -> list[EagerTensor] | None:
    def execute(given: Sequence[EagerTensor]) -> list[EagerTensor] | None:
        try:
            return original(context, device, op, given, attrs, count)
        finally:
            variables_may_have_changed()

    tracers = _thread.tracers
    if not (tracers and tracers.eager):
        return execute(inputs)
    _thread.tracers = _UNWATCHED
    try:
        return tracers.eager.op(op if isinstance(op, str) else op.decode(), inputs, attrs, caller, execute)
    finally:
        _thread.tracers = tracers


def _call_flat(original: Function, function: AtomicFunction, *arguments: object) -> object:
    """Note which function is being called, since `_call_function` is given only its name."""
    _thread.function = function
    try:
        return original(function, *arguments)
    finally:
        _thread.function = None


def _call_function(
    original: Callable[..., list[EagerTensor] | None],
    caller: FrameType,
    eager: Context,
    name: bytes,
    arguments: Sequence[EagerTensor],
    count: int,
) -> list[EagerTensor] | None:
    def execute(given: Sequence[EagerTensor], callee: bytes, outputs: int) -> list[EagerTensor] | None:
        try:
            return original(eager, callee, list(given), outputs)
        finally:
            variables_may_have_changed()  # a call that can be cancelled does not pass through `_execute`

    tracers, function = current_tracers(), _thread.function
    graphs = tracers.graphs
    if graphs is None or function is None or function.name != name or name.startswith(internals.HOUSEKEEPING_FUNCTIONS):
        return unwatched(execute, arguments, name, count)

    def invoker(given: Sequence[EagerTensor]) -> Invoke:
        invoke = partial(execute, given)
        return invoke if graphs.optimize else without_rewrites()(invoke)

    if tracers.eager:
        return unwatched(tracers.eager.function, function, arguments, caller, invoker) or None
    call = graphs.function_call(function, arguments, invoker(arguments))
    # The wrapper of one function never sees the code that applies the gradients that the function returns.
    return unwatched(partial(graphs.drive, sees_later_updates=_thread.tracers is None), call) or None


class _TaggedAttrs(tuple[Any, ...]):
    """An op's attributes, tagged with the op. A tape passes them to `_differentiate`, which so learns the op."""

    forward: Node | tf.Operation | None


def _record_gradient(
    original: Function, op: str, inputs: Sequence[tf.Tensor], attrs: Attrs | None, outputs: Sequence[tf.Tensor]
) -> None:
    tracers = current_tracers()
    if tracers.graphs and outputs:
        attrs = _TaggedAttrs(attrs or ())
        is_eager = isinstance(outputs[0], EagerTensor)
        attrs.forward = (tracers.eager.last_node if tracers.eager else None) if is_eager else outputs[0].op
    original(op, inputs, attrs, outputs)


def _differentiate(op: str, attrs: Attrs | None, *arguments: object) -> Sequence[tf.Tensor | None]:
    """Run one op's gradient function for a tape, and mark the ops that it makes as that op's gradient."""
    forward, eager = getattr(attrs, "forward", None), current_tracers().eager
    gradient = partial(internals.gradient_function, op, attrs, *arguments)
    if isinstance(forward, tf.Operation):
        with internals.making_gradient_of(forward):
            return gradient()
    if eager is None:
        return gradient()
    previous, eager.forward = eager.forward, forward
    try:
        return gradient()
    finally:
        eager.forward = previous


def _differentiate_graph(original: Function, scope: str, op: tf.Operation, *arguments: object) -> object:
    """Mark the ops that `tf.gradients` makes as an op's gradient. TensorFlow does not, inside loops and calls."""
    with internals.making_gradient_of(op):
        return original(scope, op, *arguments)


def _take_gradient(
    original: Function,
    tape: object,
    targets: Sequence[EagerTensor],
    sources: Sequence[EagerTensor],
    *arguments: object,
    **options: object,
) -> object:
    eager = current_tracers().eager
    if not (eager and tf.executing_eagerly()):
        gradients = original(tape, targets, sources, *arguments, **options)
        if tf.inside_function():
            with suppress(Exception):  # the function then has no figures
                marks.mark_gradients(targets, sources, gradients)
        return gradients
    with eager.differentiating(targets):
        gradients = original(tape, targets, sources, *arguments, **options)
    unwatched(eager.differentiated, targets, sources, gradients)
    return gradients


def _enter_tape(original: Function, caller: FrameType, tape: tf.GradientTape) -> tf.GradientTape:
    _patch_keras()
    if (eager := current_tracers().eager) and tf.executing_eagerly():
        unwatched(eager.tape_opens, caller)
    return original(tape)


def _patch_keras() -> None:
    """Patch Keras's optimizers, if the program has imported them and that has not been done."""
    points = [(internals.KERAS_RATE, _read_rate), *((point, _scale_loss) for point in internals.KERAS_SCALINGS)]
    for (module, kind, name), hook in points:
        owner = getattr(sys.modules.get(module), kind, None)
        if hasattr(owner, name) and not hasattr(getattr(owner, name), "__wrapped__"):
            patch(_patches.undo, owner, name, _hooked(getattr(owner, name), hook))


def _read_rate(original: Function, optimizer: object) -> object:
    rate, graphs = original(optimizer), current_tracers().graphs
    with suppress(Exception):  # the step then has no learning rate
        native = getattr(rate, "handle", rate)
        if tf.inside_function():
            marks.mark_rate(native)
        elif graphs:
            unwatched(graphs.figures.rate_seen, native)
    return rate


def _scale_loss(original: Function, optimizer: object, loss: object) -> object:
    scaled, graphs = original(optimizer, loss), current_tracers().graphs
    if tf.inside_function():
        marks.mark_scaling(loss, scaled)
    elif graphs:
        unwatched(graphs.figures.loss_scaled, loss, scaled)
    return scaled


def _read(original: Function, caller: FrameType, tensor: EagerTensor) -> Fetched:
    tracers = _thread.tracers
    if tracers and tracers.eager and not internals.is_shape_inference(caller):
        tensor = unwatched(tracers.eager.read, tensor)
    return original(tensor)


def _run_session(
    original: Function,
    session: Session,
    fetches: object,
    feed_dict: object = None,
    options: tf.compat.v1.RunOptions = None,
    run_metadata: tf.compat.v1.RunMetadata = None,
) -> object:
    tracers = current_tracers()
    if tracers.graphs is None:
        return original(session, fetches, feed_dict, options, run_metadata)
    if tracers.eager:
        unwatched(tracers.eager.end_before_graph_call)
    is_nested = tracers.eager is not None and tracers.eager.in_call
    run = partial(tracers.graphs.run_session, is_callable_runner=_thread.is_callable_runner, is_nested=is_nested)
    return unwatched(run, session, original, fetches, feed_dict, options, run_metadata)


def _make_callable(
    original: Function,
    session: Session,
    fetches: object,
    feed_list: Sequence[tf.Tensor | str] | None = None,
    accept_options: bool = False,
) -> object:
    own = original(session, fetches, feed_list, accept_options)
    return make_callable(session, fetches, feed_list, accept_options) if current_tracers().graphs else own


def _partial_run(original: Function, *arguments: object, **options: object) -> object:
    if current_tracers().graphs:
        report_unseen(Unseen("Session.partial_run", _PARTIAL_RUN))
    return original(*arguments, **options)


def _make_session(
    original: Function, session: Session, target: str = "", graph: tf.Graph = None, config: ConfigProto = None
) -> None:
    graphs = current_tracers().graphs
    original(session, target, graph, unoptimized(config) if graphs and not graphs.optimize else config)


PATCHED: Sequence[tuple[object, str, Function]] = (
    (*internals.FAST_PATH, _fast_path),
    (*internals.EXECUTE, _execute),
    (*internals.CALL_FLAT, _call_flat),
    (*internals.CALL_FUNCTION, _call_function),
    (*internals.RECORD_GRADIENT, _record_gradient),
    (*internals.GRAPH_GRADIENT, _differentiate_graph),
    (*internals.TAPE_GRADIENT, _take_gradient),
    (*internals.TAPE_ENTER, _enter_tape),
    (*internals.TENSOR_READ, _read),
    (*internals.SESSION_RUN, _run_session),
    (*internals.SESSION_MAKE_CALLABLE, _make_callable),
    (*internals.SESSION_PARTIAL_RUN, _partial_run),
    (*internals.SESSION_INIT, _make_session),
)
# After `original`, these hooks take the frame that called it.
_HOOKS_WITH_CALLER = (_execute, _call_function, _enter_tape, _read)


def _apply(undo: ExitStack) -> None:
    variables_may_have_changed()  # while we were not looking
    for owner, name, hook in PATCHED:
        patch(undo, owner, name, _hooked(getattr(owner, name), hook))
    undo.callback(internals.register_gradient_function, internals.gradient_function)
    internals.register_gradient_function(_differentiate)


@lru_cache(maxsize=2 * len(PATCHED))  # the patches are applied again for every call of a wrapped function
def _hooked(original: Function, hook: Function) -> Function:
    def hooked(*arguments: object, **options: object) -> object:
        return hook(original, *arguments, **options)

    def hooked_with_caller(*arguments: object, **options: object) -> object:
        return hook(original, sys._getframe(1), *arguments, **options)

    return wraps(original)(hooked_with_caller if hook in _HOOKS_WITH_CALLER else hooked)


_patches = SharedPatches(_apply)
