"""The entry point of the TensorFlow adapter."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, RuntimeAdapter

try:
    from tfdbg_cli.runtimes.tensorflow import wrappers
    from tfdbg_cli.runtimes.tensorflow.eager.tracer import ThreadTracer
    from tfdbg_cli.runtimes.tensorflow.facts import gathering
    from tfdbg_cli.runtimes.tensorflow.graph.call import RUNTIME
    from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
except (ImportError, AttributeError) as error:
    raise Unsupported(
        f"TensorFlow {tf.__version__} lacks something that tfdbg relies on ({error}). Install TensorFlow 2.17 to 2.22."
    ) from error


class TensorFlowAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        if is_session(target):
            return wrappers.WrappedSession(target, attachment)
        if isinstance(target, tf.types.experimental.PolymorphicFunction | tf.types.experimental.ConcreteFunction):
            return wrappers.WrappedGraphFunction(target, attachment)
        if callable(target):
            return wrappers.WrappedCallable(target, attachment)
        raise Unsupported(f"A {type(target).__name__} cannot be run. Wrap a session, a function or a Keras model.")

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        graphs = GraphTracer(attachment)
        facts = gathering(graphs, attachment.facts) if attachment.facts else nullcontext()
        with facts, wrappers.watching_program(graphs, ThreadTracer(graphs), every_thread=True):
            yield


def is_session(target: object) -> bool:
    """True also for an object that holds a session, such as a MonitoredSession."""
    return hasattr(target, "run") and hasattr(target, "graph")


def create_decorator(options: object) -> RuntimeAdapter:
    return TensorFlowAdapter()
