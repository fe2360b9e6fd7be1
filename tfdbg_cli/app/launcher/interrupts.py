"""Ctrl-C or SIGUSR1 during a long job opens the debugger at the next run."""

import os
import signal
import threading
import weakref
from types import FrameType

from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.trace.control import Level

_DEFAULTS = {signal.SIGINT: signal.default_int_handler}
if hasattr(signal, "SIGUSR1"):
    _DEFAULTS[signal.SIGUSR1] = signal.SIG_DFL  # type: ignore[assignment]

# Signal handlers belong to the process, so all of its debuggers share one.
_listeners: "weakref.WeakSet[Controller]" = weakref.WeakSet()
_exit_requested = threading.Event()


def listen(controller: Controller) -> None:
    """Let the signals interrupt this controller. A handler that the program has set is left in place."""
    _listeners.add(controller)
    if _on_main_thread():
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) is default:
                signal.signal(number, _on_signal)


def stop_listening(controller: Controller | None = None) -> None:
    if controller:
        _listeners.discard(controller)
    if _on_main_thread() and not list(_listeners):
        for number, default in _DEFAULTS.items():
            if signal.getsignal(number) is _on_signal:
                signal.signal(number, default)


def exit_main_thread() -> None:
    """Make the main thread exit too. SystemExit ends only the thread that raises it, and `exit` must end them all."""
    wake = getattr(signal, "SIGUSR1", None)
    if wake and not _on_main_thread() and signal.getsignal(wake) is _on_signal:
        _exit_requested.set()
        signal.pthread_kill(threading.main_thread().ident or 0, wake)


def _on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


def _on_signal(number: int, frame: FrameType | None) -> None:
    if _exit_requested.is_set():
        _exit_requested.clear()
        raise SystemExit(0)
    controllers = [controller for controller in _listeners if controller.process == os.getpid()]
    running = [
        controller
        for controller in controllers
        if controller.debugger.stop_condition.level > Level.UNWATCHED and not controller.debugger.paused
    ]
    if number == signal.SIGINT:
        running = [controller for controller in running if controller.is_busy and not controller.interrupted]
        if not running:
            for controller in controllers:
                controller.release_terminal()
            raise KeyboardInterrupt
        os.write(2, b"\ntfdbg: stopping as soon as it can. Ctrl-C again interrupts the program.\n")
    for controller in running:
        controller.interrupted = True
