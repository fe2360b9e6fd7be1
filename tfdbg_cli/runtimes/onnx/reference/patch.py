"""Watches every ReferenceEvaluator of a program that was not edited."""

import inspect
import weakref
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, cast

from onnx.reference import ReferenceEvaluator

from tfdbg_cli.runtimes.onnx.backend import Feed
from tfdbg_cli.runtimes.onnx.fetches import Fetches
from tfdbg_cli.runtimes.onnx.reentry import is_passing_through
from tfdbg_cli.runtimes.onnx.reference.backend import ReferenceBackend
from tfdbg_cli.runtimes.onnx.wrappers import watch_evaluator
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.control import Observer


@contextmanager
def watch_all_evaluators(observer: Observer) -> Iterator[None]:
    backends: weakref.WeakKeyDictionary[ReferenceEvaluator, ReferenceBackend] = weakref.WeakKeyDictionary()

    def watched(original: Function) -> Function:
        def run(
            evaluator: ReferenceEvaluator, output_names: Fetches, feed_inputs: Feed, *args: Any, **kwargs: Any
        ) -> Any:
            if is_passing_through() or _is_called_by_onnx():
                return original(evaluator, output_names, feed_inputs, *args, **kwargs)
            if evaluator not in backends:
                # The reference is weak, since a strong one from the value to its key would keep the evaluator alive.
                backends[evaluator] = ReferenceBackend(cast(Callable[[], ReferenceEvaluator], weakref.ref(evaluator)))
            own_run = partial(original, evaluator)
            return watch_evaluator(backends[evaluator], observer, own_run, output_names, feed_inputs, *args, **kwargs)

        return run

    with ExitStack() as undo:
        patch_function(undo, ReferenceEvaluator, "run", watched)
        yield


def _is_called_by_onnx() -> bool:
    """The onnx package runs evaluators of its own on single ops, as when an exporter folds constants."""
    frame = inspect.currentframe()
    while frame and frame.f_globals is globals():
        frame = frame.f_back
    return frame is not None and frame.f_globals.get("__name__", "").startswith("onnx.reference.")
