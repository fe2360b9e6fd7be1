"""One attached client's prompt, in the job's process. `remote.py` is its other half."""

from dataclasses import replace
from typing import Any, NoReturn

from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.protos.debug_pb2 import DebugTensorWatch
from tfdbg_cli.service.handover import Handover
from tfdbg_cli.service.job_socket import Peer
from tfdbg_cli.service.jobs import Job
from tfdbg_cli.service.protocol import Answer, Client, PageView, State, StopEvent
from tfdbg_cli.service.server import LocalClient
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Completions, Output, Screen, failure
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine, Span, Style, link

# These read pages, whose lazy lines may load tensors. At a stop they therefore run on the stopped thread.
_READS = {name for name in vars(Client) if not name.startswith("_")} - {"state", "open_stop", "execute"}
_BRIEF_PAUSE = ("watch", "unwatch")  # after these commands a job that was running goes on
_MAX_CELLS = 2000
_MAX_LINES = 5000
_WAYS_IN = (
    ("health", "health", "the loss, gradient norm and learning rate so far"),
    ("runs", "runs", "the latest runs"),
    ("history loss", "history loss", "a curve over the steps"),
    ("run", "run", "pause after the next step, and browse its tensors"),
    ("step", "step", "pause at the next step's first op"),
    ("break PLACE", "help break", "pause, and set a breakpoint"),
    ("watch NODE", "help watch", "keep a tensor from every step"),
    ("detach", "detach", "leave; the job goes on as it did before"),
)


class AttachedPrompt(LocalClient):
    """Has pages of its own, which last whether the program runs or is paused."""

    def __init__(self, shell: Shell, handover: Handover, peer: Peer, job: Job) -> None:
        super().__init__(shell)
        self._own_shell = shell.snapshot()
        self._own_shell.terminal_released = _no_terminal
        self._handover = handover
        self._peer = peer
        self._job = job
        self._is_waiting = False  # a command has resumed the program, and the next stop has not been opened
        self._own_watches: list[DebugTensorWatch] = []

    @property
    def _shell(self) -> Shell:
        return self._own_shell

    @property
    def _is_paused(self) -> bool:
        return self.pause is not None and self.pause is self._handover.stop

    def answer(self, name: str, arguments: list[Any]) -> object:
        if any(isinstance(screen, Screen) and max(screen.width, screen.height) > _MAX_CELLS for screen in arguments):
            raise BadArguments(f"A screen may have {_MAX_CELLS:,} rows and columns.")
        if name in ("lines", "page_lines"):
            arguments = [max(arguments[0], 0), max(min(arguments[1], arguments[0] + _MAX_LINES), 0)]
        if name in _READS and self._is_paused:
            return self._handover.call(self._peer, lambda: getattr(self, name)(*arguments))
        if name in _READS or name in ("state", "open_stop", "run_line", "wait", "interrupt", "detach", "has_command"):
            return getattr(self, name)(*arguments)
        raise BadArguments(f'The job knows no request "{name}".')

    def close(self) -> None:
        """A client that goes without a word leaves nothing behind, not even its watches."""
        watcher = self._live_shell.debugger.watcher
        if self._own_watches:
            watcher.watches = [watch for watch in watcher.watches if watch not in self._own_watches]
        self._let_go()

    def detach(self) -> None:
        self._own_watches = []
        self._let_go()

    def has_command(self, name: str) -> bool:
        """Whether the program has registered a command of this name."""
        return name in self._live_shell.debugger.user_commands

    def state(self) -> State:
        if self.pause and self.pause.exit:
            return State.EXITING
        if self._is_waiting:
            return State.RUNNING
        if self._is_paused:
            return State.PAUSED
        is_open = self._handover.stop is not None and self._handover.holder in (None, self._peer)
        return State.STOPPED if is_open else State.ATTACHED

    def open_stop(self, screen: Screen) -> StopEvent:
        """Show where the program is stopped or, if it is not, how to look into it."""
        self._is_waiting = False
        if self.state() is not State.ATTACHED:
            self._handover.take(self._peer)
            if stop := self._handover.stop:
                self.pause = stop
                event = self._handover.call(self._peer, lambda: self._open_on_stopped_thread(screen))
                assert isinstance(event, StopEvent)
                return event
        self._look_at_snapshot()
        return StopEvent(self.title(), self._remember(self._shell.open(self._running_page, screen)))

    def _open_on_stopped_thread(self, screen: Screen) -> StopEvent:
        self._shell.point_at(self._live_shell.debugger)
        event = super().open_stop(screen)
        return replace(event, answer=replace(event.answer, menu=_with_detach(event.answer.menu)))

    def page(self) -> PageView:
        page = super().page()
        return replace(page, menu=_with_detach(page.menu))

    def title(self) -> RichLine:
        if self._is_paused:
            return RichLine(super().title(), Span(f" │ process {self._job.pid} paused", Style.WARNING))
        passed = self._live_shell.debugger.passed_runs
        last = passed[-1] if passed else None
        place = "no run yet" if last is None else f"step {last.step}" if last.step else f"run #{last.number}"
        is_held = self._live_shell.debugger.paused and self._handover.holder is not self._peer
        status = Span("paused at another prompt", Style.WARNING) if is_held else Span("running", Style.GOOD)
        return RichLine(Span("tfdbg", Style.BOLD), f" │ {self._job.name} │ {place} │ ", status)

    def complete(self, line: str, cursor: int) -> Completions:
        if not self._is_paused:
            self._look_at_snapshot()
        return super().complete(line, cursor)

    def run_line(self, line: str, screen: Screen) -> tuple[Answer, State]:
        """`execute`, and the state that it led to. By the next request, a program that was resumed may have ended."""
        answer = self._execute_paused(line, screen) if self._is_paused else self._execute_running(line, screen)
        return answer, self.state()

    def wait(self) -> bool:
        """Wait for the stop that the last command leads to. False if the client cancelled."""
        return self._handover.wait_for_stop(self._peer, "The job is running. Ctrl-C pauses it")

    def interrupt(self) -> None:
        self._handover.take(self._peer)
        self._handover.ask_for_stop()

    def _execute_running(self, line: str, screen: Screen) -> Answer:
        self._look_at_snapshot()
        answer = self.execute(line, screen)
        if not self._shell.lacked_pause:
            return answer
        was_free = self._handover.holder is not self._peer and self._handover.stop is None
        try:
            self.interrupt()
        except Unsupported as error:
            return self._remember(failure(error))
        if self._handover.wait_for_stop(self._peer, "Waiting for the job's next step. Ctrl-C cancels"):
            stop = self.open_stop(screen)
            if was_free and self._handover.is_at_fault:  # the command was not meant for this stop
                return stop.answer
            answer = self._execute_paused(line, screen)
            goes_on = line.split()[0] in _BRIEF_PAUSE or not self._output.ok
        else:
            answer, goes_on = self._remember(failure(KeyboardInterrupt())), True
        if goes_on and was_free:
            self._let_go()
        return answer

    def _execute_paused(self, line: str, screen: Screen) -> Answer:
        debugger = self._live_shell.debugger

        def execute() -> Answer:
            watches = list(debugger.watcher.watches)
            answer = self.execute(line, screen)
            self._own_watches += [watch for watch in debugger.watcher.watches if watch not in watches]
            self._is_waiting = not debugger.paused
            return answer

        answer = self._handover.call(self._peer, execute)
        assert isinstance(answer, Answer)
        return answer

    def _let_go(self) -> None:
        self._handover.leave(self._peer)
        self._shell.menu = _running_menu()
        self._shell.pages.drop_lazy_pages()

    def _look_at_snapshot(self) -> None:
        self.pause = None
        self._shell.point_at(self._live_shell.debugger.snapshot())

    def _running_page(self, screen: Screen) -> Output:
        job = self._job
        lines = [RichLine(Span(f"Attached to {job.name}: ", Style.TITLE), job.command), RichLine()]
        for text, command, purpose in _WAYS_IN:
            lines.append(RichLine("  ", link(text, command), " " * (15 - len(text)), Span(purpose, Style.DIM)))
        return Output(lines, menu=_running_menu())


def _running_menu() -> Menu:
    return Menu(MenuItem(name, name) for name in ("health", "runs", "run", "step", "help", "detach"))


def _with_detach(menu: list[MenuItem] | None) -> list[MenuItem] | None:
    """One click should not end somebody's job, so the menu offers `detach` in the place of `exit`."""
    return menu and [MenuItem("detach", "detach") if item.content == "exit" else item for item in menu]


def _no_terminal() -> NoReturn:
    raise Unsupported("This command needs the job's own terminal. While attached, eval reads the program's values.")
