"""Watches every InferenceSession of a program that was not edited.

The class's methods are patched, not the module's name for it, so it does not matter how or when it was imported.
"""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import onnxruntime

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.onnx.claims import is_claimed
from tfdbg_cli.runtimes.onnx.ort.host import OrtHost
from tfdbg_cli.runtimes.onnx.ort.session import UNOPTIMIZED, changed
from tfdbg_cli.runtimes.onnx.sessions import UNWATCHED_METHODS, warn_unwatched_method, watch
from tfdbg_cli.runtimes.patching import Function, patch_function


@contextmanager
def watch_all_sessions(attachment: Attachment) -> Iterator[None]:
    owner, patches = onnxruntime.InferenceSession, _Patches(attachment)
    with ExitStack() as undo:
        patch_function(undo, owner, "__init__", patches.constructor)
        patch_function(undo, owner, "run", patches.run)
        patch_function(undo, owner, "run_with_ort_values", patches.run_with_ort_values)
        for name in UNWATCHED_METHODS:
            patch_function(undo, owner, name, _with_notice)
        yield


class _Patches:
    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._hosts: weakref.WeakKeyDictionary[Any, OrtHost] = weakref.WeakKeyDictionary()

    def constructor(self, original: Function) -> Function:
        def construct(session: Any, path_or_bytes: Any, sess_options: Any = None, *args: Any, **kwargs: Any) -> None:
            if self._attachment.optimize:
                original(session, path_or_bytes, sess_options, *args, **kwargs)
            else:
                with changed(sess_options or onnxruntime.SessionOptions(), _UNOPTIMIZED) as options:
                    original(session, path_or_bytes, options, *args, **kwargs)
            self._host(session)  # takes hold of the model's file while it is still there

        return construct

    def run(self, original: Function) -> Function:
        def run(session: Any, output_names: Any, input_feed: Any, run_options: Any = None) -> Any:
            return self._watch(original, session, output_names, input_feed, run_options, returns_ort_values=False)

        return run

    def run_with_ort_values(self, original: Function) -> Function:
        def run(session: Any, output_names: Any, input_dict_ort_values: Any, run_options: Any = None) -> Any:
            feed = input_dict_ort_values
            return self._watch(original, session, output_names, feed, run_options, returns_ort_values=True)

        return run

    def _watch(self, original: Function, session: Any, fetches: Any, feed: Any, run_options: Any, **kind: bool) -> Any:
        if is_claimed():
            return original(session, fetches, feed, run_options)
        host = self._host(session)
        if host.session != session:  # made before the patch, and since replaced by one without fused kernels
            session = host.session

        def invoke(asked: Any) -> Any:
            return original(session, asked, feed, run_options)

        return watch(host, self._attachment.observer, fetches, feed, invoke, run_options=run_options, **kind)

    def _host(self, session: Any) -> OrtHost:
        if session not in self._hosts:
            # A strong reference from the value to its key would keep every session alive.
            host = self._hosts[session] = OrtHost(weakref.proxy(session))
            if not self._attachment.optimize:
                host.turn_optimization_off()
        return self._hosts[session]


_UNOPTIMIZED = {"graph_optimization_level": UNOPTIMIZED}


def _with_notice(original: Function) -> Function:
    def method(*args: Any, **kwargs: Any) -> Any:
        if not is_claimed():
            warn_unwatched_method(original.__name__)
        return original(*args, **kwargs)

    return method
