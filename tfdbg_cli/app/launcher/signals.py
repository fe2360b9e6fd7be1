"""Shares the process's signal handlers with the program, which sees only its own.

Our handlers stand in for the default ones, and `signal.getsignal` reports them as the defaults. That matters because
libraries such as Lightning set their own handler only if they find none.
"""

import _signal  # type: ignore[import-not-found]
import signal
import threading
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from types import FrameType
from typing import Any

from tfdbg_cli.app.launcher.held_exceptions import raise_in_program
from tfdbg_cli.runtimes.patching import patch

Handler = Callable[[int, FrameType | None], object]

# The `signal` module calls these. Patching them, and not that module, also covers `from signal import signal`.
_set_handler, _get_handler = _signal.signal, _signal.getsignal


def on_main_thread() -> bool:
    return threading.current_thread() is threading.main_thread()


class SharedHandlers:
    """Between `install` and `remove`, which only the main thread may call.

    `stand_ins` handle their signals while the program leaves those at the default. `before_program` hears of each
    signal that goes to a handler of the program's.
    """

    def __init__(self, stand_ins: Mapping[int, Handler], before_program: Callable[[int], None]) -> None:
        self._stand_ins = stand_ins
        self._before_program = before_program
        self._programs_handlers: dict[int, Handler] = {}
        self._handling: list[int] = []
        self._undo: ExitStack | None = None

    def install(self) -> None:
        if self._undo is None:
            self._undo = ExitStack()
            patch(self._undo, _signal, "signal", self._set)
            patch(self._undo, _signal, "getsignal", self._get)
            for number in signal.valid_signals():
                handler = _get_handler(number)
                if callable(handler) or (number in self._stand_ins and handler == _default_of(number)):
                    self._set(number, handler)

    def remove(self) -> None:
        undo, self._undo = self._undo, None
        if undo:
            undo.close()
            for number in {*self._stand_ins, *self._programs_handlers}:
                if (handler := self._get(number)) != _get_handler(number):
                    _set_handler(number, handler)
            self._programs_handlers.clear()

    def is_standing_in(self, number: int) -> bool:
        return number in self._stand_ins and _get_handler(number) is self._stand_ins[number]

    def _get(self, number: int) -> Any:
        if self.is_standing_in(number):
            return _default_of(number)
        handler = _get_handler(number)
        return self._programs_handlers[number] if handler == self._run_programs_handler else handler

    def _set(self, number: int, handler: Any) -> Any:
        previous = self._get(number)
        # A handler that restores the default action means to send the signal again, and to die of it.
        means_to_die = number in self._handling and not callable(handler)
        if number in self._stand_ins and handler == _default_of(number) and not means_to_die:
            _set_handler(number, self._stand_ins[number])
        elif callable(handler) and on_main_thread():
            self._programs_handlers[number] = handler
            _set_handler(number, self._run_programs_handler)
        else:
            _set_handler(number, handler)
        return previous

    def _run_programs_handler(self, number: int, frame: FrameType | None) -> None:
        self._before_program(number)
        self._handling.append(number)
        try:
            self._programs_handlers[number](number, frame)
        except Exception as error:  # SystemExit and KeyboardInterrupt pass our guards by themselves
            raise_in_program(error, frame)
        finally:
            self._handling.pop()


def _default_of(number: int) -> object:
    return signal.default_int_handler if number == signal.SIGINT else _signal.SIG_DFL
