"""Watches each test under `pytest --tfdbg`, and takes the terminal back from pytest at a stop."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from typing import TYPE_CHECKING

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.app.coverage import Coverage, names_of
from tfdbg_cli.app.diff.prompt import open_comparison, open_run
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.trace.run import Run

if TYPE_CHECKING:
    from pytest import PytestPluginManager

_active: list[PytestDebugger] = []


class PytestDebugger:
    """Gives each test a session of its own, which stops at a fault. `exited` is set if the person types `exit`."""

    def __init__(self, plugins: PytestPluginManager, commands: Sequence[str] | None) -> None:
        self.exited = False
        self._plugins = plugins
        self._coverage = Coverage()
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
            # pytest suspended its capture before this hook ended. If we left it resumed, it would swallow the report.
            if capture := self._plugins.getplugin("capturemanager"):
                capture.suspend_global_capture()

    def start(self) -> None:
        with self.terminal():  # choosing a front end looks at standard input, which pytest replaces
            session = _PytestSession(self._options)
        session.owner, session.debugger.sees_whole_program = self, True
        session.debugger.observers.append(self._coverage)
        self._hooks.callback(session.close)
        self._hooks.enter_context(self._coverage.collecting())
        self._hooks.enter_context(watching_all_runtimes(session.attach()))

    def summary(self) -> list[str]:
        """What the tests' passing does not cover. Empty if all was seen."""
        unseen = self._coverage.unseen(ran_to_end=False)
        if not (unseen or self._coverage.runs):
            return ["Nothing was watched: no test made a run on a runtime that tfdbg knows."]
        return [f"Not seen: {names_of(unseen)}.", *(missed.reason for missed in unseen)] if unseen else []

    def stop(self) -> None:
        self._hooks.close()

    @contextmanager
    def terminal(self) -> Iterator[None]:
        """Suspend pytest's capture of the standard streams for the block."""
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


class _PytestSession(Session):
    owner: PytestDebugger

    def interact(self) -> None:
        with self.owner.terminal():
            try:
                super().interact()
            finally:
                self.release()
                self.owner.exited |= self.debugger.exiting


@contextmanager
def pytest_debugger_suspended() -> Iterator[PytestDebugger | None]:
    """Stop watching the current test, if one is watched, for the block. Our assertions watch their own runs."""
    if not _active:
        yield None
        return
    owner = _active[-1]
    owner.stop()
    try:
        yield owner
    finally:
        owner.start()
