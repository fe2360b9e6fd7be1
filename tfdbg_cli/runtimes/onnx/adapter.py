"""ONNX models, on ONNX Runtime or on the evaluator that comes with the onnx package."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, RuntimeAdapter, Wrapper
from tfdbg_cli.runtimes.onnx.host import ONNX_RUNTIME, REFERENCE, ReferenceHost
from tfdbg_cli.runtimes.onnx.sessions import InferenceSessionWrapper, ReferenceEvaluatorWrapper


def create_decorator(options: object) -> RuntimeAdapter:
    return _OnnxDecorator()


def create_reference_decorator(options: object) -> RuntimeAdapter:
    return _ReferenceDecorator()


class _OnnxDecorator(RuntimeAdapter):
    runtime = ONNX_RUNTIME

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        if isinstance(target, Wrapper):
            target = target._target
        if _is_instance(target, "onnxruntime", "InferenceSession"):
            from tfdbg_cli.runtimes.onnx.ort.host import OrtHost

            host = OrtHost(target)
            if not attachment.optimize:
                host.turn_optimization_off()
            return InferenceSessionWrapper(host.session, host, attachment)
        if _is_instance(target, "onnx.reference", "ReferenceEvaluator"):
            return ReferenceEvaluatorWrapper(target, ReferenceHost(lambda: target), attachment)
        raise Unsupported(
            f"A {type(target).__name__} cannot be wrapped. "
            "Wrap an onnxruntime.InferenceSession or an onnx.reference.ReferenceEvaluator."
        )

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        from tfdbg_cli.runtimes.onnx.ort.patch import watch_all_sessions

        return watch_all_sessions(attachment)


class _ReferenceDecorator(_OnnxDecorator):
    runtime = REFERENCE

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        from tfdbg_cli.runtimes.onnx.reference_patch import watch_all_evaluators

        return watch_all_evaluators(attachment.observer)


def _is_instance(target: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], name))
