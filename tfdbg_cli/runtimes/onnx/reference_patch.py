"""Watches every ReferenceEvaluator of a program that was not edited."""

import sys
import weakref
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

from onnx.reference import ReferenceEvaluator

from tfdbg_cli.runtimes.onnx.host import ReferenceHost
from tfdbg_cli.runtimes.onnx.patching import Method, is_claimed, replaced
from tfdbg_cli.runtimes.onnx.sessions import watch_evaluator
from tfdbg_cli.trace.control import Observer


def watch_all_evaluators(observer: Observer) -> AbstractContextManager[None]:
    hosts: weakref.WeakKeyDictionary[Any, ReferenceHost] = weakref.WeakKeyDictionary()

    def watched(original: Method) -> Method:
        def run(evaluator: Any, output_names: Any, feed_inputs: Any, *args: Any, **kwargs: Any) -> Any:
            # The onnx package evaluates single ops this way, as when an exporter folds constants.
            if is_claimed() or sys._getframe(1).f_globals.get("__name__", "").startswith("onnx.reference."):
                return original(evaluator, output_names, feed_inputs, *args, **kwargs)
            if evaluator not in hosts:
                hosts[evaluator] = ReferenceHost(weakref.ref(evaluator))
            own_run = partial(original, evaluator)
            return watch_evaluator(hosts[evaluator], observer, own_run, output_names, feed_inputs, *args, **kwargs)

        return run

    return replaced(ReferenceEvaluator, "run", watched)
