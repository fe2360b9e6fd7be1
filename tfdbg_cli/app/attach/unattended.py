"""Lets a job with no prompt of its own, under `check` or `record`, be attached to."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

from tfdbg_cli.app.attach.host import Host
from tfdbg_cli.app.launcher import interrupts
from tfdbg_cli.app.targets import TargetKind, target_kind
from tfdbg_cli.core.unseen import Unseen, note_unseen
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.debugger.stop_condition import StopCondition
from tfdbg_cli.trace.control import Observer

if TYPE_CHECKING:
    from tfdbg_cli.shell.dispatcher import Shell

_ENDED_EARLY = Unseen("the rest of the job", "The job was ended by exit, at an attached prompt.", cut_short=True)


@contextmanager
def attachable(arguments: Namespace, observer: Observer, mode: str, recording: str | None = None) -> Iterator[Observer]:
    """The observer to give the adapters. It passes every run on to `observer`, and pauses only for a client."""
    if arguments.no_attach or target_kind(arguments) is not TargetKind.SCRIPT:
        yield observer
        return
    debugger = Debugger(StopCondition.detached(), ignore=arguments.ignore)
    debugger.sees_whole_program = True
    debugger.observers.append(observer)
    job = _UnattendedJob(debugger, arguments.strict, mode, recording)
    try:
        yield job.controller
    finally:
        job.host.close()
        debugger.watcher.close()


class _UnattendedJob:
    """The controller's `UserInterface`."""

    def __init__(self, debugger: Debugger, strict: bool, mode: str, recording: str | None) -> None:
        self.controller = Controller(debugger, self, strict=strict)
        self._shell: Shell | None = None
        self.host = Host(self.controller, self._open_shell, mode, recording)

    def _open_shell(self) -> Shell:
        from tfdbg_cli.app.session import shell_for

        self._shell = self._shell or shell_for(self.controller.debugger)
        return self._shell

    def interact(self) -> None:
        from tfdbg_cli.app.session import pause_of
        from tfdbg_cli.ui.batch import Batch

        debugger = self.controller.debugger
        try:
            with interrupts.at_prompt(debugger, Batch([], None)):
                if self.host.handover.holder is None or not self.host.handover.serve(pause_of(debugger)):
                    debugger.resume(StopCondition.detached())
        finally:
            if debugger.exiting:
                note_unseen(_ENDED_EARLY)

    def progress(self, label: str, done: int, total: int | None) -> None:
        """It has no screen to draw on."""

    def release(self) -> None:
        """It has no terminal to give back."""
