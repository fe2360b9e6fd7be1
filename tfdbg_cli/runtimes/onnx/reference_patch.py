"""Watches every ReferenceEvaluator of a program that was not edited."""

import sys
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from onnx.reference import ReferenceEvaluator

from tfdbg_cli.runtimes.onnx.claims import is_claimed
from tfdbg_cli.runtimes.onnx.host import ReferenceHost
from tfdbg_cli.runtimes.onnx.sessions import watch_evaluator
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.control import Observer


@contextmanager
def watch_all_evaluators(observer: Observer) -> Iterator[None]:
    hosts: weakref.WeakKeyDictionary[Any, ReferenceHost] = weakref.WeakKeyDictionary()

    def watched(original: Function) -> Function:
        def run(evaluator: Any, output_names: Any, feed_inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # The onnx package evaluates single ops this way, as when an exporter folds constants.
            if is_claimed() or sys._getframe(1).f_globals.get("__name__", "").startswith("onnx.reference."):
                return original(evaluator, output_names, feed_inputs, *args, **kwargs)
            if evaluator not in hosts:
                hosts[evaluator] = ReferenceHost(weakref.ref(evaluator))
            own_run = partial(original, evaluator)
            return watch_evaluator(hosts[evaluator], observer, own_run, output_names, feed_inputs, *args, **kwargs)

        return run

    with ExitStack() as undo:
        patch_function(undo, ReferenceEvaluator, "run", watched)
        yield
