"""The adapters for ONNX Runtime and for the reference evaluator. Either one wraps both kinds of object."""

import sys
from contextlib import AbstractContextManager
from typing import Any

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, RuntimeAdapter, Wrapper
from tfdbg_cli.runtimes.onnx.reference.backend import ReferenceBackend
from tfdbg_cli.runtimes.onnx.runtime import ONNX_RUNTIME, REFERENCE
from tfdbg_cli.runtimes.onnx.wrappers import InferenceSessionWrapper, ReferenceEvaluatorWrapper


def create_decorator(options: object) -> RuntimeAdapter:
    return _OrtAdapter()


def create_reference_decorator(options: object) -> RuntimeAdapter:
    return _ReferenceAdapter()


class _OrtAdapter(RuntimeAdapter):
    runtime = ONNX_RUNTIME

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        if isinstance(target, Wrapper):
            target = target._target
        if _is_instance(target, "onnxruntime", "InferenceSession"):
            from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend

            backend = OrtBackend(target)
            if not attachment.optimize:
                backend.turn_optimization_off()
            return InferenceSessionWrapper(backend.session, backend, attachment)
        if _is_instance(target, "onnx.reference", "ReferenceEvaluator"):
            return ReferenceEvaluatorWrapper(target, ReferenceBackend(lambda: target), attachment)
        raise Unsupported(
            f"A {type(target).__name__} cannot be wrapped. "
            "Wrap an onnxruntime.InferenceSession or an onnx.reference.ReferenceEvaluator."
        )

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        from tfdbg_cli.runtimes.onnx.ort.patch import watch_all_sessions

        return watch_all_sessions(attachment)


class _ReferenceAdapter(_OrtAdapter):
    runtime = REFERENCE

    def install(self, attachment: Attachment) -> AbstractContextManager[None]:
        from tfdbg_cli.runtimes.onnx.reference.patch import watch_all_evaluators

        return watch_all_evaluators(attachment.observer)


def _is_instance(target: object, module: str, name: str) -> bool:
    return module in sys.modules and isinstance(target, getattr(sys.modules[module], name))
