"""Sessions of ONNX Runtime that tfdbg makes for itself. Only imported where ONNX Runtime is installed."""

import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import onnxruntime

UNOPTIMIZED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
# Errors reach us as exceptions, so the runtime's log would only scribble on the screen.
QUIET: Mapping[str, Any] = {"log_severity_level": 4, "enable_profiling": False, "optimized_model_filepath": ""}
DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"

_options_lock = threading.RLock()


class OwnSession(onnxruntime.InferenceSession):
    """Never watched: it keeps the methods that the class had before any patch."""

    __init__ = onnxruntime.InferenceSession.__init__
    run = onnxruntime.InferenceSession.run
    run_with_iobinding = onnxruntime.InferenceSession.run_with_iobinding
    run_with_ort_values = onnxruntime.InferenceSession.run_with_ort_values


def new_options(**settings: Any) -> Any:
    options = onnxruntime.SessionOptions()
    for name, value in {**QUIET, **settings}.items():
        setattr(options, name, value)
    return options


def providers_of(session: Any) -> list[tuple[str, dict[str, str]]]:
    options = session.get_provider_options()
    return [(name, options.get(name, {})) for name in session.get_providers()]


def session_like(session: Any, model: str | bytes, config: Mapping[str, str], **settings: Any) -> Any:
    """A session with another one's providers, options and custom ops, but for these settings."""
    settings = {**QUIET, **settings}
    copy = session._sess.session_options  # a new object each time, with all but the custom ops
    for key, value in config.items():
        copy.add_session_config_entry(key, value)
    try:
        with changed(copy, settings):
            return OwnSession(model, copy, providers_of(session), enable_fallback=0)
    except Exception:
        if session._sess_options_initial is None:
            raise
    with changed(session._sess_options_initial, settings) as options:
        return OwnSession(model, options, providers_of(session), enable_fallback=0)


@contextmanager
def changed(options: Any, settings: Mapping[str, Any]) -> Iterator[Any]:
    """Borrow a program's SessionOptions, which cannot be copied."""
    with _options_lock:
        before = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)
