"""A replacement for TensorFlow's own debug wrapper, so that a script needs only a change of import.

It joins one adapter to a debugger by name, which nothing in `app/` may do.
"""

import os
import re
import threading
from pathlib import Path
from typing import Any

from tfdbg_cli.app.launcher.hooks import active_attachment
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.runtimes.tensorflow.adapter import is_session
from tfdbg_cli.runtimes.tensorflow.wrappers import WrappedSession


class LocalCLIDebugWrapperSession(WrappedSession):
    """A TensorFlow session that opens the debugger at each `run`.

    `ui_type` is "auto", "curses", "readline" or "batch". With `thread_name_filter`, a regular expression, only threads
    whose names match are debugged. Values stay in memory and nothing is logged, so `dump_root` and `log_usage` have no
    effect.
    """

    def __init__(
        self,
        sess: Any,
        dump_root: str | os.PathLike[str] | None = None,
        log_usage: bool = True,
        ui_type: str = "auto",
        thread_name_filter: str | None = None,
    ) -> None:
        if not is_session(sess):
            raise TypeError(f"Expected a TensorFlow session, not {type(sess).__name__}.")
        if dump_root:
            _require_empty(Path(dump_root).expanduser())
        self._thread_names = re.compile(thread_name_filter or "")
        super().__init__(sess, active_attachment() or Session(Options(ui=ui_type)).attach())

    @property
    def session(self) -> Any:
        """The session that is wrapped."""
        return self._target

    def _watches_this_thread(self) -> bool:
        return self._thread_names.match(threading.current_thread().name) is not None


def _require_empty(dump_root: Path) -> None:
    """TensorFlow's wrapper refuses these, and a script should behave alike with either."""
    if dump_root.is_file():
        raise ValueError(f"dump_root path points to a file: {dump_root}")
    if dump_root.is_dir() and any(dump_root.iterdir()):
        raise ValueError(f"dump_root path points to a non-empty directory: {dump_root}")
