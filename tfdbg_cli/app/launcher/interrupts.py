"""Ctrl-C or SIGUSR1 during a long job opens the debugger at the next run. Where it cannot, the job comes to no harm."""

from __future__ import annotations

import os
import signal
import sys
import threading
import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FrameType
from typing import TYPE_CHECKING

from tfdbg_cli.app.launcher import ending, workers
from tfdbg_cli.app.launcher.held_exceptions import WaitCutShort, raise_in_program, waiting
from tfdbg_cli.app.launcher.signals import Handler, SharedHandlers, on_main_thread
from tfdbg_cli.debugger.stop_condition import StopCondition
from tfdbg_cli.trace.control import Level

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger
    from tfdbg_cli.debugger.controller import Controller
    from tfdbg_cli.ui.frontend import Frontend

# Signal handlers belong to the process, so all of its debuggers share them.
_listeners: weakref.WeakKeyDictionary[Controller, weakref.ref[Frontend]] = weakref.WeakKeyDictionary()
_commands: list[int] = []  # the process of each `command_running` block
_shields = ExitStack()
_shielding = threading.Event()
_exit_requested = threading.Event()
_interrupted: weakref.WeakSet[Debugger] = weakref.WeakSet()  # those whose next stop a signal has asked for


@contextmanager
def command_running() -> Iterator[None]:
    """Handle signals for the whole of a command, whether or not it has a prompt."""
    _commands.append(os.getpid())
    if on_main_thread():
        _handlers.install()
    try:
        yield
    finally:
        _commands.pop()
        stop_listening()


def listen(controller: Controller, frontend: Frontend) -> None:
    """Let the signals interrupt this controller. A handler that the program sets takes the place of ours."""
    _listeners[controller] = weakref.ref(frontend)
    if on_main_thread():
        _handlers.install()
        if _can_prompt(controller) and not _shielding.is_set():
            _shielding.set()
            _shields.callback(_shielding.clear)
            workers.shield_workers(_shields)


def stop_listening(controller: Controller | None = None) -> None:
    if controller:
        _listeners.pop(controller, None)
    if on_main_thread() and not _commands and not any(_listeners):
        _handlers.remove()
        _shields.close()


@contextmanager
def at_prompt(debugger: Debugger, frontend: Frontend) -> Iterator[None]:
    """Encloses a stop. If one of the program's signal handlers raises, the stop ends and the program gets that."""
    before, was_interrupted = debugger.stop_condition, debugger in _interrupted
    _interrupted.discard(debugger)
    try:
        with waiting():
            yield
    except WaitCutShort as cut:
        debugger.resume(StopCondition.detached())
        frontend.notify("One of the program's signal handlers raised, so tfdbg is detaching.")
        raise_in_program(cut.error, sys._getframe(2))  # the frame that holds the `with`
    except SystemExit as request:
        if debugger.exiting:
            stop_program(request)
        raise
    else:
        if was_interrupted and frontend.ran_out_of_commands:
            debugger.resume(before)
            frontend.notify("There are no more commands. The job goes on, and is still watched.")


def stop_program(request: SystemExit) -> None:
    """Call before raising `request`. By itself, SystemExit ends only the thread that raises it, and can be caught."""
    is_first_request = not ending.is_stopping()  # a second one must not cut the main thread's clean-up short
    ending.insist_on(request)
    wake = getattr(signal, "SIGUSR1", None)
    if wake and is_first_request and not on_main_thread() and _handlers.is_standing_in(wake):
        _exit_requested.set()
        signal.pthread_kill(threading.main_thread().ident or 0, wake)


def _can_prompt(controller: Controller) -> bool:
    frontend = _listeners[controller]()
    return frontend is not None and frontend.can_take_commands


def _controllers() -> list[Controller]:
    return [controller for controller in _listeners if controller.process == os.getpid()]


def _is_watching(controller: Controller) -> bool:
    return controller.debugger.stop_condition.level > Level.UNWATCHED


def _interrupt(controller: Controller) -> None:
    controller.interrupted = True
    _interrupted.add(controller.debugger)


def _on_ctrl_c(number: int, frame: FrameType | None) -> None:
    controllers = _controllers()
    if any(controller.debugger.paused for controller in controllers):
        raise KeyboardInterrupt  # the prompt takes it
    busy = [
        controller
        for controller in controllers
        if _is_watching(controller) and _can_prompt(controller) and controller.is_busy and not controller.interrupted
    ]
    if not busy:
        for controller in controllers:
            controller.release_terminal()
        workers.interrupt_workers()
        raise KeyboardInterrupt
    _say("\ntfdbg: stopping as soon as it can. Ctrl-C again interrupts the program.")
    for controller in busy:
        _interrupt(controller)


def _on_sigusr1(number: int, frame: FrameType | None) -> None:
    if _exit_requested.is_set():
        _exit_requested.clear()
        if not ending.is_program_over():
            raise SystemExit(0)
        return
    watching = list(filter(_is_watching, _controllers()))
    reachable = list(filter(_can_prompt, watching))
    for controller in reachable:
        if not controller.debugger.paused:
            _interrupt(controller)
    if not reachable and (watching or os.getpid() in _commands):
        _say("tfdbg: got SIGUSR1, but there is no prompt to open. The job goes on as before.")


def _before_programs_handler(number: int) -> None:
    if number == signal.SIGINT:
        workers.interrupt_workers()


def _say(text: str) -> None:
    """Write to the descriptor, because the signal may have interrupted a write to any of Python's streams."""
    if sys.__stderr__ is not None:  # if it is, the descriptor was closed, and may now be one of the program's files
        with suppress(OSError):
            os.write(2, f"{text}\n".encode())


_stand_ins: dict[int, Handler] = {signal.SIGINT: _on_ctrl_c}
if hasattr(signal, "SIGUSR1"):
    _stand_ins[signal.SIGUSR1] = _on_sigusr1
_handlers = SharedHandlers(_stand_ins, _before_programs_handler)
