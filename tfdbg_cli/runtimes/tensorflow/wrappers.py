"""What `wrap` returns for a session, a function and a Keras model."""

import inspect
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from functools import wraps
from typing import Any, Self

import numpy as np
import tensorflow as tf
from tensorflow.python.client.session import SessionInterface
from tensorflow.python.framework import ops, stack

from tfdbg_cli.runtimes.adapter import Attachment, FunctionWrapper, Wrapper
from tfdbg_cli.runtimes.tensorflow import hooks
from tfdbg_cli.runtimes.tensorflow.eager.tracer import ThreadTracer
from tfdbg_cli.runtimes.tensorflow.graph.graphs import Graphs
from tfdbg_cli.runtimes.tensorflow.hooks import Watch, unseen, watching

_KERAS_LOOPS = frozenset({"fit", "evaluate", "predict", "train_on_batch", "test_on_batch", "predict_on_batch"})


@contextmanager
def watching_program(graphs: Graphs, eager: ThreadTracer, every_thread: bool = False) -> Iterator[None]:
    """Watch eager ops as well as graphs, and finish the open run on leaving."""
    with watching(Watch(graphs, eager), every_thread):
        try:
            yield
        except BaseException as error:
            unseen(eager.end, error)
            raise
        unseen(eager.end, None)


class _Watched(Wrapper):
    def __init__(self, target: Any, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        self._graphs = Graphs(attachment)
        self._threads = threading.local()

    def __setattr__(self, name: str, value: Any) -> None:
        """`model.trainable = False` must reach the model."""
        if name.startswith("_"):
            super().__setattr__(name, value)
        else:
            setattr(self._target, name, value)

    @contextmanager
    def _watching(self, with_eager_ops: bool) -> Iterator[Watch]:
        """A watch of the same debugger, as under `tfdbg script.py`, is shared, so that a run is reported once."""
        watch = hooks.current_watch()
        is_ours = watch.graphs is not None and watch.graphs.observer is self._attachment.observer
        graphs = watch.graphs if watch.graphs and is_ours else self._graphs
        if not is_ours:
            graphs.begin_watching()
        if is_ours and (watch.eager or not with_eager_ops):
            yield watch
        elif with_eager_ops:
            if not hasattr(self._threads, "eager"):
                self._threads.eager = ThreadTracer(graphs)
            with watching_program(graphs, self._threads.eager):
                yield hooks.current_watch()
        else:
            with watching(Watch(graphs)):
                yield hooks.current_watch()


class WrappedSession(_Watched, SessionInterface):
    """A Session, or an object that holds one, such as a MonitoredSession."""

    @property
    def graph(self) -> Any:
        return self._target.graph

    @property
    def sess_str(self) -> Any:
        return self._target.sess_str

    def run(self, fetches: Any, feed_dict: Any = None, options: Any = None, run_metadata: Any = None) -> Any:
        with self._watching(with_eager_ops=False) if self._watches_this_thread() else watching(Watch()):
            return self._target.run(fetches, feed_dict, options, run_metadata)

    def _watches_this_thread(self) -> bool:
        return True

    def make_callable(
        self, fetches: Any, feed_list: Sequence[Any] | None = None, accept_options: bool = False
    ) -> Callable[..., Any]:
        return hooks.make_callable(self, fetches, feed_list, accept_options)

    def partial_run_setup(self, fetches: Any, feeds: Any = None) -> Any:
        with self._watching(with_eager_ops=False):
            return self._target.partial_run_setup(fetches, feeds)

    def partial_run(self, handle: Any, fetches: Any, feed_dict: Any = None) -> Any:
        return self._target.partial_run(handle, fetches, feed_dict)

    def as_default(self) -> Any:
        return stack.default_session(self)

    def __enter__(self) -> Self:
        with ExitStack() as entered:
            entered.enter_context(self._target)
            entered.enter_context(self.as_default())
            self._entered = entered.pop_all()
        return self

    def __exit__(self, *exception: Any) -> bool | None:
        return self._entered.__exit__(*exception)


class WrappedGraphFunction(_Watched, FunctionWrapper):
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


class WrappedCallable(_Watched, FunctionWrapper):
    """A plain function, a module or a Keras model. A call is one run, and so is each step of `fit` and its kin."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            return self._target(*args, **kwargs)
        with self._watching(with_eager_ops=True) as watch:
            eager = watch.eager
            assert eager
            if eager.in_step:
                return self._target(*args, **kwargs)
            label = getattr(self._target, "__name__", None) or getattr(
                self._target, "name", type(self._target).__name__
            )
            if _is_keras(self._target):  # which would make tensors of them at once, with no names
                args = tf.nest.map_structure(self._as_tensor, args)
            unseen(eager.begin_call, label, _tensors_by_name(self._target, args, kwargs))
            try:
                returned = self._target(*args, **kwargs)
            except Exception as error:
                unseen(eager.end, error)
                raise
            unseen(eager.end_call, [each for _, each in _tensors_in("", returned)])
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
    def _as_tensor(argument: Any) -> Any:
        return tf.convert_to_tensor(argument) if isinstance(argument, np.ndarray) else argument


def _is_keras(target: object) -> bool:
    return any(kind.__module__.startswith("keras.") for kind in type(target).__mro__)


def _tensors_by_name(function: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {f"arg{slot}": each for slot, each in enumerate(args)} | kwargs
    with suppress(TypeError, ValueError):
        given = dict(
            inspect.signature(function.call if _is_keras(function) else function).bind(*args, **kwargs).arguments
        )
    return {name: tensor for key, each in given.items() for name, tensor in _tensors_in(key, each)}


def _tensors_in(name: str, nested: Any) -> Iterator[tuple[str, Any]]:
    if isinstance(nested, ops.EagerTensor):
        yield name, nested
    elif isinstance(nested, dict | list | tuple):
        for key, each in nested.items() if isinstance(nested, dict) else enumerate(nested):
            yield from _tensors_in(f"{name}.{key}", each)


def _with_edits(returned: Any, eager: ThreadTracer) -> Any:
    """The user may have injected into a tensor after the program had been given it."""
    if all(eager.ops.current(each) is each for _, each in _tensors_in("", returned)):
        return returned
    return tf.nest.map_structure(eager.ops.current, returned)
