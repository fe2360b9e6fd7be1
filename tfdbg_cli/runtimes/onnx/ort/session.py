"""Makes the sessions that tfdbg runs for its own purposes."""

import re
import threading
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import onnxruntime
from onnxruntime import InferenceSession, SessionOptions

from tfdbg_cli.runtimes.onnx import internals
from tfdbg_cli.runtimes.onnx.model.source import ModelSource

internals.check_onnxruntime()

UNOPTIMIZED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
# Errors reach us as exceptions, so the runtime's log would only scribble on the screen.
QUIET: Mapping[str, object] = {"log_severity_level": 4, "enable_profiling": False, "optimized_model_filepath": ""}
DATA_FOLDER_KEY = "session.model_external_initializers_file_folder_path"

# Provider options that our sessions must not share. TensorRT keys its cache on tensor names, so another model would
# load the wrong engine from the user's cache or write one to it. A captured graph needs buffers that never move.
_NEVER_SHARED = re.compile(r"cache|dump|ep_context|(cuda|hip)_?graph|graph_?capture", re.IGNORECASE)
_ABOUT_THE_MODEL = re.compile(r"profile_(min|max|opt)_shapes|reshape_input|onnx_(bytestream|model)", re.IGNORECASE)
_GIVEN_OPTIONS = "_tfdbg_provider_options"

_options_lock = threading.RLock()


class OwnSession(InferenceSession):
    """A session that is never watched, since it keeps the methods that the class had before any patch."""

    __init__ = InferenceSession.__init__
    run = InferenceSession.run
    run_with_iobinding = InferenceSession.run_with_iobinding
    run_with_ort_values = InferenceSession.run_with_ort_values


@dataclass(frozen=True)
class SessionCloner:
    """Makes sessions that are set up as the program's is, for its model or for one derived from it."""

    session: InferenceSession
    source: ModelSource

    def clone(
        self, model: str | bytes, config: Mapping[str, str] | None = None, **settings: object
    ) -> InferenceSession:
        """A model that is given as bytes finds its external data where the program's model does."""
        folder = {DATA_FOLDER_KEY: str(self.source.folder)} if isinstance(model, bytes) else {}
        return session_like(self.session, model, {**folder, **(config or {})}, False, **settings)

    def optimizes(self) -> bool:
        return bool(self.session.get_session_options().graph_optimization_level != UNOPTIMIZED)


def new_options(**settings: object) -> SessionOptions:
    options = SessionOptions()
    for name, value in {**QUIET, **settings}.items():
        setattr(options, name, value)
    return options


def note_provider_options(
    session: InferenceSession,
    providers: Sequence[Any] | None = None,
    provider_options: Sequence[Mapping[str, object]] | None = None,
    **_: object,
) -> None:
    """Keep the options that a session's constructor was given, since some providers do not report theirs."""
    named = [provider for provider in providers or () if isinstance(provider, tuple)]
    setattr(session, _GIVEN_OPTIONS, dict(named or zip(providers or (), provider_options or (), strict=False)))


def providers_of(session: InferenceSession, one_node: bool = False) -> list[tuple[str, dict[str, str]]]:
    """The providers for a session of ours. A model of one node also lacks the inputs that some options name."""
    reported, given = session.get_provider_options(), getattr(session, _GIVEN_OPTIONS, {})

    def shared(options: Mapping[str, object]) -> dict[str, str]:
        return {
            key: str(value)
            for key, value in options.items()
            if not (_NEVER_SHARED.search(key) or (one_node and _ABOUT_THE_MODEL.search(key)))
        }

    return [(name, shared(reported.get(name) or given.get(name, {}))) for name in session.get_providers()]


def session_like(
    session: InferenceSession, model: str | bytes, config: Mapping[str, str], one_node: bool, **settings: object
) -> InferenceSession:
    """A session with another one's providers, options and custom ops. `settings` override its options."""
    settings = {**QUIET, **settings}
    copy, providers = internals.copy_of_options(session), providers_of(session, one_node)
    for key, value in config.items():
        copy.add_session_config_entry(key, value)
    try:
        with changed(copy, settings):
            return OwnSession(model, copy, providers, enable_fallback=0)
    except Exception:  # the model may need custom ops, which only the program's own options hold
        if internals.given_options(session) is None:
            raise
    with changed(internals.given_options(session), settings) as options:
        return OwnSession(model, options, providers, enable_fallback=0)


@contextmanager
def changed(options: SessionOptions, settings: Mapping[str, object]) -> Iterator[SessionOptions]:
    """Change a program's SessionOptions for the length of the block, since they cannot be copied."""
    with _options_lock:
        before = {name: getattr(options, name) for name in settings}
        try:
            for name, value in settings.items():
                setattr(options, name, value)
            yield options
        finally:
            for name, value in before.items():
                setattr(options, name, value)
