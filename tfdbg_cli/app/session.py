"""Puts one debugging session together: the debugger, its shell, the service and a front end."""

import atexit
import time
import weakref
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from socket import gethostname
from typing import TextIO

from tfdbg_cli.app.attach.host import Host, this_job
from tfdbg_cli.app.launcher import interrupts
from tfdbg_cli.app.plugins import variants
from tfdbg_cli.app.targets import call_model
from tfdbg_cli.core import display
from tfdbg_cli.core.durations import seconds_in
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions
from tfdbg_cli.core.unseen import warn
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.debugger.filters import TensorFilter
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.handlers.run import stops
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.runtimes.adapter import Attachment, optimization_allowed
from tfdbg_cli.runtimes.models import OpenedModel
from tfdbg_cli.service.server import Pause, Service
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.registry import Handler
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.run import Run
from tfdbg_cli.ui.choose import open_frontend

_open_sessions: "weakref.WeakSet[Session]" = weakref.WeakSet()


@dataclass(frozen=True)
class Options:
    """The arguments of `wrap`, and the command line's flags. `stream` is where batch output goes."""

    stop: str = "start"
    ui: str = "auto"
    commands: Sequence[str] | None = None
    debug_options: DebugOptions | None = None
    strict: bool = False
    optimize: bool = True
    ignore: Sequence[str] = ()
    budget: int | None = None
    json: bool = False
    stream: TextIO | None = None
    light: bool = False
    attach: bool = True  # listen for `tfdbg attach`
    wait: str | float | None = None  # how long a stop that nobody here can take is held for `tfdbg attach`
    mode: str = "wrap"  # what the list of jobs says that the program runs under


class Session:
    """The controller's `UserInterface`, and the `Controls` that a wrapped object offers.

    For a live program, give `attach()` to an adapter, and the controller calls `interact` at each stop. For runs that
    are over, pass a debugger that holds them and call `interact` yourself. `close` may be called more than once.
    """

    _is_open = False

    def __init__(self, options: Options, debugger: Debugger | None = None, same_feed: bool = False) -> None:
        if options.stop not in ("start", "fault", "spike"):
            raise BadArguments(f'stop is "start", "fault" or "spike", not "{options.stop}".')
        stop_condition = None if options.stop == "start" else StopCondition.until_fault()
        if options.wait is not None and not options.attach:
            raise BadArguments("--wait holds a stop for tfdbg attach, so it cannot be used with --no-attach.")
        self.options = options
        self._wait_seconds = 0.0 if options.wait is None else seconds_in(options.wait)
        ignore = [options.ignore] if isinstance(options.ignore, str) else options.ignore
        self.debugger = debugger or Debugger(
            stop_condition, Watcher(options.debug_options), ignore, stops_at_spikes=options.stop == "spike"
        )
        self.debugger.budget = options.budget
        self.first_page: Callable[[Debugger, Screen], Output] | None = None  # replaces the next stop's page
        self.frontend = open_frontend(options.ui, options.commands, options.json, options.stream)
        self.shell = shell_for(self.debugger)
        self.service = Service(self.shell)
        self._controller: Controller | None = None
        self._host: Host | None = None
        self._same_feed = same_feed
        self._is_open = True
        _open_sessions.add(self)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.frontend.close()
            if self._host:
                self._host.close()
            self.debugger.watcher.close()
            interrupts.stop_listening(self._controller)

    # weakref.finalize would hold the front end, which refers back to this session, so neither would ever be freed.
    __del__ = close

    def attach(self) -> Attachment:
        """What an adapter needs to report a program's runs here."""
        self._controller = Controller(self.debugger, self, strict=self.options.strict, same_feed=self._same_feed)
        interrupts.listen(self._controller, self.frontend)
        if self.options.attach and not self._same_feed:
            self._host = Host(self._controller, lambda: self.shell, self.options.mode)
        # Only a lightly watched step can be held before its update, which is the point of stopping at a spike.
        light = self.options.light or self.options.stop == "spike"
        return Attachment(self._controller, self.options.optimize and optimization_allowed(), self, light)

    def debug_model(self, model: OpenedModel) -> None:
        """Run the model on the same feed again and again, until the person detaches or exits."""
        observer = self.attach().observer
        while self.debugger.stop_condition.level > Level.UNWATCHED:
            call_model(model, observer)

    def program_ended(self) -> None:
        if self._controller:
            interrupts.stop_listening(self._controller)
            self._controller.program_ended()
        steps = (entry.health for entry in self.debugger.health.training)
        if self.debugger.spikes and all(step.loss is None and step.grad_norm is None for step in steps):
            warn("no training step's loss or gradient norm was seen, so no spike could be found.")

    def interact(self) -> None:
        debugger, page, self.first_page = self.debugger, self.first_page, None
        pause = pause_of(debugger, page)
        with interrupts.at_prompt(debugger, self.frontend):
            if not self._lend_stop(pause):
                with self._at_own_prompt(), self.service.paused(self.frontend, pause.first_page, pause.title) as client:
                    self.frontend.interact(client)
        if debugger.stop_condition.level is Level.UNWATCHED:
            interrupts.stop_listening(self._controller)

    @property
    def is_lent(self) -> bool:
        """Whether an attached client has the job's stops."""
        return bool(self._host and self._host.handover.holder)

    def offer_stop(self, seconds: float) -> None:
        """Stay at the stop for this long, with no prompt. A client that attaches meanwhile gets it."""
        if self._host:
            self._host.handover.serve(pause_of(self.debugger), seconds)
        else:
            time.sleep(seconds)

    def _lend_stop(self, pause: Pause) -> bool:
        """Give the stop to the attached client that has the job, or wait for one. False if none took it."""
        if self._host is None:
            return False
        handover, job = self._host.handover, this_job()
        if handover.holder:
            self.frontend.release()
            if handover.serve(pause):
                return True
        if not self._wait_seconds or self.frontend.can_take_commands or self.debugger.stop is Stop.NO_PROGRAM:
            return False
        if job is None:
            self.frontend.notify("This stop is not held, since the job cannot be attached to.")
            return False
        self.frontend.notify(pause.title().text.removeprefix("tfdbg │ "))
        self.frontend.notify(
            f"The job is held for {self.options.wait}. On {gethostname()}, run: tfdbg attach {job.pid}"
        )
        if handover.serve(pause, self._wait_seconds):
            return True
        self.frontend.notify("Nobody attached in time.")
        return False

    def _at_own_prompt(self) -> AbstractContextManager[None]:
        return self._host.handover.at_own_prompt() if self._host else nullcontext()

    def progress(self, label: str, done: int, total: int | None) -> None:
        if self._host and self._host.handover.holder:
            return  # an attached client is waiting, and not the person at the job's terminal
        self.frontend.progress(label, done, total)

    def release(self) -> None:
        self.frontend.release()

    @property
    def current_run(self) -> Run | None:
        return self.debugger.current_run

    def add_tensor_filter(self, filter_name: str, tensor_filter: TensorFilter) -> None:
        if not isinstance(filter_name, str) or not callable(tensor_filter):
            raise TypeError("add_tensor_filter takes a name and a function of (datum, tensor).")
        if not filter_name:
            raise ValueError("A tensor filter needs a name.")
        self.debugger.filters[filter_name] = tensor_filter

    def register_command_handler(
        self, prefix: str, handler: Handler, help_info: str, prefix_aliases: Sequence[str] | None = None
    ) -> None:
        self.shell.register_command_handler(prefix, handler, help_info, prefix_aliases)
        self.debugger.user_commands |= {prefix, *(prefix_aliases or ())}

    def register_tab_comp_context(self, context_words: Sequence[str], comp_items: Sequence[str]) -> None:
        self.shell.register_tab_comp_context(context_words, comp_items)


def shell_for(debugger: Debugger) -> Shell:
    debugger.open_counterpart, display.renderer = _open_counterpart, _notebook_html
    debugger.variants = lambda: [variant.name for variant in variants()]
    return Shell(debugger, all_commands())


def pause_of(debugger: Debugger, page: Callable[[Debugger, Screen], Output] | None = None) -> Pause:
    """The debugger's present stop. `page` replaces the body of its first page."""
    return Pause(lambda screen: stops.opening(debugger, screen, page), lambda: stops.title(debugger))


def _open_counterpart(run: Run, what: str) -> Run:
    from tfdbg_cli.app.diff.sides import counterpart

    return counterpart(run, what)


def _notebook_html(subject: object) -> str | None:
    from tfdbg_cli.handlers.report.html import fragment

    return fragment(subject)


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        session.close()
