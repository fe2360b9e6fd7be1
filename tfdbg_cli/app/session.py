"""Puts one debugging session together: the debugger, its shell, the service and a front end."""

import atexit
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TextIO

from tfdbg_cli.app.launcher import interrupts
from tfdbg_cli.app.targets import call_model
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions
from tfdbg_cli.core.unseen import warn
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.debugger.filters import TensorFilter
from tfdbg_cli.debugger.stop_condition import StopCondition
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.handlers.run import stops
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.runtimes.adapter import Attachment, optimization_allowed
from tfdbg_cli.runtimes.models import OpenedModel
from tfdbg_cli.service.server import Service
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
        self.options = options
        ignore = [options.ignore] if isinstance(options.ignore, str) else options.ignore
        self.debugger = debugger or Debugger(
            stop_condition, Watcher(options.debug_options), ignore, stops_at_spikes=options.stop == "spike"
        )
        self.debugger.budget = options.budget
        self.debugger.open_counterpart = _open_counterpart
        self.first_page: Callable[[Debugger, Screen], Output] | None = None  # replaces the next stop's page
        self.frontend = open_frontend(options.ui, options.commands, options.json, options.stream)
        self.shell = Shell(self.debugger, all_commands())
        self.service = Service(self.shell)
        self._controller: Controller | None = None
        self._same_feed = same_feed
        self._is_open = True
        _open_sessions.add(self)

    def close(self) -> None:
        if self._is_open:
            self._is_open = False
            self.frontend.close()
            self.debugger.watcher.close()
            interrupts.stop_listening(self._controller)

    # weakref.finalize would hold the front end, which refers back to this session, so neither would ever be freed.
    __del__ = close

    def attach(self) -> Attachment:
        """What an adapter needs to report a program's runs here."""
        self._controller = Controller(self.debugger, self, strict=self.options.strict, same_feed=self._same_feed)
        interrupts.listen(self._controller, self.frontend)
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
        with (
            interrupts.at_prompt(debugger, self.frontend),
            self.service.paused(
                self.frontend, lambda screen: stops.opening(debugger, screen, page), lambda: stops.title(debugger)
            ) as client,
        ):
            self.frontend.interact(client)
        if debugger.stop_condition.level is Level.UNWATCHED:
            interrupts.stop_listening(self._controller)

    def progress(self, label: str, done: int, total: int | None) -> None:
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


def _open_counterpart(run: Run, what: str) -> Run:
    from tfdbg_cli.app.diff.sides import counterpart

    return counterpart(run, what)


@atexit.register
def _close_all() -> None:
    for session in list(_open_sessions):
        session.close()
