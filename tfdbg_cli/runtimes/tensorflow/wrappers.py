"""What `wrap` returns for a session, a function and a Keras model."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial, wraps
from typing import Any, Self

import numpy as np
import tensorflow as tf

from tfdbg_cli.runtimes.adapter import Attachment, FunctionWrapper, Wrapper
from tfdbg_cli.runtimes.steps.manual import on_step
from tfdbg_cli.runtimes.tensorflow import hooks, internals
from tfdbg_cli.runtimes.tensorflow.eager.tracer import ThreadTracer
from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
from tfdbg_cli.runtimes.tensorflow.hooks import Tracers, unwatched, watching
from tfdbg_cli.runtimes.tensorflow.internals import (
    EagerTensor,
    Session,
    SessionInterface,
)

_KERAS_LOOPS = frozenset({"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"})


@contextmanager
def watching_program(graphs: GraphTracer, eager: ThreadTracer, every_thread: bool = False) -> Iterator[None]:
    """Watch eager ops as well as graphs, and finish the open run on leaving."""
    with watching(Tracers(graphs, eager), every_thread), on_step(partial(unwatched, eager.end_step)):
        try:
            yield
        except BaseException as error:
            unwatched(eager.end, error)
            raise
        unwatched(eager.end, None)


class _TracingWrapper(Wrapper):
    def __init__(self, target: Any, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        self._graphs = GraphTracer(attachment)
        self._threads = threading.local()

    def __setattr__(self, name: str, value: object) -> None:
        """Set public attributes on the target, so that `model.trainable = False` reaches the model."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._target, name, value)

    @contextmanager
    def _watching(self, with_eager_ops: bool) -> Iterator[Tracers]:
        """Watch this thread while the block lasts.

        If the same debugger is watching it already, as under `tfdbg script.py`, use its tracers, so that each run is
        reported once.
        """
        tracers = hooks.current_tracers()
        is_same_debugger = tracers.graphs is not None and tracers.graphs.observer is self._attachment.observer
        graphs = tracers.graphs if tracers.graphs and is_same_debugger else self._graphs
        if not is_same_debugger:
            graphs.begin_watching()
        if is_same_debugger and (tracers.eager or not with_eager_ops):
            yield tracers
        elif with_eager_ops:
            if not hasattr(self._threads, "eager"):
                self._threads.eager = ThreadTracer(graphs)
            with watching_program(graphs, self._threads.eager):
                yield hooks.current_tracers()
        else:
            with watching(Tracers(graphs)):
                yield hooks.current_tracers()


class WrappedSession(_TracingWrapper, SessionInterface):
    """A Session, or an object that holds one, such as a MonitoredSession."""

    @property
    def graph(self) -> tf.Graph:
        return self._target.graph

    @property
    def sess_str(self) -> Any:
        return self._target.sess_str

    def run(
        self,
        fetches: object,
        feed_dict: object = None,
        options: tf.compat.v1.RunOptions = None,
        run_metadata: tf.compat.v1.RunMetadata = None,
    ) -> Any:
        with self._watching(with_eager_ops=False) if self._watches_this_thread() else watching(Tracers()):
            return self._target.run(fetches, feed_dict, options, run_metadata)

    def _watches_this_thread(self) -> bool:
        return True

    def make_callable(
        self, fetches: object, feed_list: Sequence[tf.Tensor | str] | None = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        return hooks.make_callable(self, fetches, feed_list, accept_options)

    def partial_run_setup(self, fetches: object, feeds: object = None) -> Any:
        with self._watching(with_eager_ops=False):
            return self._target.partial_run_setup(fetches, feeds)

    def partial_run(self, handle: str, fetches: object, feed_dict: object = None) -> Any:
        return self._target.partial_run(handle, fetches, feed_dict)

    def as_default(self) -> AbstractContextManager[Session]:
        return internals.default_session(self)

    def __enter__(self) -> Self:
        with ExitStack() as entered:
            entered.enter_context(self._target)
            entered.enter_context(self.as_default())
            self._entered = entered.pop_all()
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._entered.__exit__(*exception)


class WrappedGraphFunction(_TracingWrapper, FunctionWrapper):
    """A `tf.function`, or one of its concrete functions."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a method, a `tf.function` has its own traces and variables for each instance."""
        if instance is None or not hasattr(type(self._target), "__get__"):
            return self
        bound = object.__new__(type(self))
        vars(bound).update(vars(self), _target=self._target.__get__(instance, owner))
        return bound

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():  # being traced into another graph
            return self._target(*args, **kwargs)
        with self._watching(with_eager_ops=tf.config.functions_run_eagerly()):
            return self._target(*args, **kwargs)


class WrappedCallable(_TracingWrapper, FunctionWrapper):
    """A plain function, a module or a Keras model. A call is one run, and so is each step of a Keras loop."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return self._target(*args, **kwargs)
        with self._watching(with_eager_ops=True) as tracers:
            eager = tracers.eager
            assert eager
            if eager.in_step:
                return self._target(*args, **kwargs)
            label = getattr(self._target, "__name__", None) or getattr(
                self._target, "name", type(self._target).__name__
            )
            if _is_keras(self._target):  # Keras would convert the arrays itself, and the feeds would lose their names
                args = tf.nest.map_structure(self._as_tensor, args)
            unwatched(eager.begin_call, label, _tensors_by_name(self._target, args, kwargs))
            try:
                returned = self._target(*args, **kwargs)
            except Exception as error:
                unwatched(eager.end, error)
                raise
            unwatched(eager.end_call, [tensor for _, tensor in _tensors_in("", returned)])
            return _with_edits(returned, eager)

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in _KERAS_LOOPS:
            return found

        @wraps(found)
        def watched(*args: Any, **kwargs: Any) -> Any:
            with self._watching(with_eager_ops=True):
                return found(*args, **kwargs)

        return watched

    @staticmethod
    def _as_tensor(argument: object) -> object:
        return tf.convert_to_tensor(argument) if isinstance(argument, np.ndarray) else argument


def _is_keras(target: object) -> bool:
    return any(base.__module__.startswith("keras.") for base in type(target).__mro__)


def _tensors_by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, EagerTensor]:
    given = {f"arg{slot}": argument for slot, argument in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        given = dict(
            inspect.signature(function.call if _is_keras(function) else function).bind(*args, **kwargs).arguments
        )
    return {name: tensor for key, argument in given.items() for name, tensor in _tensors_in(key, argument)}


def _tensors_in(name: str, nested: object) -> Iterator[tuple[str, EagerTensor]]:
    if isinstance(nested, EagerTensor):
        yield name, nested
    elif isinstance(nested, dict | list | tuple):
        for key, item in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from _tensors_in(f"{name}.{key}", item)


def _with_edits(returned: object, eager: ThreadTracer) -> object:
    """What a call returned, with each tensor that the user injected into replaced by its new value."""
    if all(eager.ops.current(tensor) is tensor for _, tensor in _tensors_in("", returned)):
        return returned
    return tf.nest.map_structure(eager.ops.current, returned)
