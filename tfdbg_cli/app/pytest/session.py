"""Watches each test under `pytest --tfdbg`, and takes the terminal back from pytest at a stop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.app.diff.prompt import open_comparison, open_run
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.trace.run import Run

_active: list[Watch] = []


class Watch:
    def __init__(self, plugins: Any, commands: Sequence[str] | None) -> None:
        self.exited = False
        self._plugins = plugins
        self._options = Options(stop="fault", commands=commands)
        self._hooks = ExitStack()

    @contextmanager
    def watching(self) -> Iterator[None]:
        _active.append(self)
        try:
            self.start()
            with self._hooks:
                yield
        finally:
            _active.remove(self)
            # pytest has stopped capturing by now, and would lose its report on the test to a capture left running.
            if capture := self._plugins.getplugin("capturemanager"):
                capture.suspend_global_capture()

    def start(self) -> None:
        with self.terminal():  # the front end is chosen by what standard input is
            session = _Session(self._options)
        session.watch, session.debugger.sees_whole_program = self, True
        self._hooks.callback(session.close)
        self._hooks.enter_context(watching_all_runtimes(session.attach()))

    def stop(self) -> None:
        self._hooks.close()

    @contextmanager
    def terminal(self) -> Iterator[None]:
        capture = self._plugins.getplugin("capturemanager")
        if capture is None:
            yield
            return
        capture.suspend(in_=True)
        try:
            yield
        finally:
            capture.resume()

    def show_comparison(self, comparison: Comparison) -> None:
        with self.terminal():
            open_comparison(comparison, Options(commands=self._options.commands))

    def show_run(self, run: Run) -> None:
        with self.terminal():
            open_run(run, Options(commands=self._options.commands))


class _Session(Session):
    watch: Watch

    def interact(self) -> None:
        with self.watch.terminal():
            try:
                super().interact()
            finally:
                self.release()
                self.watch.exited |= self.debugger.exiting


@contextmanager
def standing_aside() -> Iterator[Watch | None]:
    """An assertion watches its own runs, so the test's watch, if there is one, waits for it."""
    if not _active:
        yield None
        return
    watch = _active[-1]
    watch.stop()
    try:
        yield watch
    finally:
        watch.start()
