"""Watches every InferenceSession of a program that was not edited.

The class's methods are patched, not the module's name for it, so it does not matter how or when it was imported.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from onnxruntime import InferenceSession, IOBinding, RunOptions, SessionOptions

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.backend import Feed
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.fetches import Fetches
from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend
from tfdbg_cli.runtimes.onnx.ort.binding import note_all_bindings
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, changed, note_provider_options
from tfdbg_cli.runtimes.onnx.reentry import is_passing_through
from tfdbg_cli.runtimes.onnx.wrappers import (
    UNWATCHED_METHODS,
    OrtValuesCall,
    warn_unwatched_method,
    watch,
    watch_binding,
)
from tfdbg_cli.runtimes.patching import Function, patch_function


@contextmanager
def watch_all_sessions(attachment: Attachment) -> Iterator[None]:
    owner, patches = InferenceSession, _Patches(attachment)
    with ExitStack() as undo:
        patch_function(undo, owner, "__init__", patches.constructor)
        patch_function(undo, owner, "run", patches.run)
        patch_function(undo, owner, "run_with_ort_values", patches.run_with_ort_values)
        patch_function(undo, owner, "run_with_iobinding", patches.run_with_iobinding)
        note_all_bindings(undo)
        for name in UNWATCHED_METHODS:
            patch_function(undo, owner, name, _with_notice)
        yield


class _Patches:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._backends: weakref.WeakKeyDictionary[InferenceSession, OrtBackend] = weakref.WeakKeyDictionary()

    def constructor(self, original: Function) -> Function:
        def construct(
            session: InferenceSession,
            path_or_bytes: object,
            sess_options: SessionOptions | None = None,
            *args: Any,
            **kwargs: Any,
        ) -> None:
            if self._attachment.optimize:
                original(session, path_or_bytes, sess_options, *args, **kwargs)
            else:
                with changed(sess_options or SessionOptions(), {"graph_optimization_level": UNOPTIMIZED}) as options:
                    original(session, path_or_bytes, options, *args, **kwargs)
            note_provider_options(session, *args, **kwargs)
            self._backend(session)  # opens the model's file now, in case the program deletes it

        return construct

    def run(self, original: Function) -> Function:
        def run(
            session: InferenceSession, output_names: Fetches, input_feed: Feed, run_options: RunOptions | None = None
        ) -> Any:
            return self._watch(original, session, output_names, input_feed, run_options, OnnxCall)

        return run

    def run_with_ort_values(self, original: Function) -> Function:
        def run(
            session: InferenceSession,
            output_names: Fetches,
            input_dict_ort_values: Feed,
            run_options: RunOptions | None = None,
        ) -> Any:
            feed = input_dict_ort_values
            return self._watch(original, session, output_names, feed, run_options, OrtValuesCall)

        return run

    def run_with_iobinding(self, original: Function) -> Function:
        def run(session: InferenceSession, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
            call = partial(original, session, iobinding, run_options)
            if is_passing_through():
                call()
            else:
                watch_binding(self._backend(session), self._attachment.observer, iobinding, call)

        return run

    def _watch(
        self,
        original: Function,
        session: InferenceSession,
        fetches: Fetches,
        feed: Feed,
        run_options: RunOptions | None,
        call_type: type[OnnxCall],
    ) -> Any:
        if is_passing_through():
            return original(session, fetches, feed, run_options)
        backend = self._backend(session)
        if backend.session != session:
            # The session was made before the patch, and a clone without fused kernels now runs in its place.
            session = backend.session

        def invoke(asked: Fetches) -> Any:
            return original(session, asked, feed, run_options)

        return watch(
            backend, self._attachment.observer, fetches, feed, invoke, run_options=run_options, call_type=call_type
        )

    def _backend(self, session: InferenceSession) -> OrtBackend:
        if session not in self._backends:
            # A strong reference from the value to its key would keep every session alive.
            backend = self._backends[session] = OrtBackend(weakref.proxy(session))
            if not self._attachment.optimize:
                backend.turn_optimization_off()
        return self._backends[session]


def _with_notice(original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        if not is_passing_through():
            warn_unwatched_method(original.__name__)
        return original(*args, **kwargs)

    return method
