"""The `Client` that a front end gets under `tfdbg attach`. It passes each request on to a job's socket."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

from tfdbg_cli.core.errors import BadArguments, BadInput, TfdbgError
from tfdbg_cli.core.progress import ProgressSink
from tfdbg_cli.service import jobs
from tfdbg_cli.service.connection import Connection
from tfdbg_cli.service.jobs import Job
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.service.protocol import Answer, Client, DisplaySettings, PageView, State, StopEvent
from tfdbg_cli.service.wire import ConnectionLost
from tfdbg_cli.shell.output import Completions, Output, Screen, failure
from tfdbg_cli.shell.text import RichLine, Span, Style

LocalCommand = Callable[[list[str], Screen], Output | Answer]

_DETACH_SECONDS = 5
_ENDED = "The job has ended."
_NO_PAGE = PageView("", 0, 0, 0, None, False, None, False, False)


class RemoteClient(Client):
    """`Client` states the contract of each method. If the job ends, the state becomes EXITING and nothing raises.

    `local_commands` are answered in this process, unless the program has a command of that name. Each takes the words
    after its name, and returns an output, or an answer that the job has given.
    """

    def __init__(self, job: Job, progress: ProgressSink, confirms_exit: bool = False) -> None:
        self.connection = Connection(job)
        self.local_commands: dict[str, LocalCommand] = {"rank": self._switch_rank}
        self.has_detached = False
        self.has_job_ended = False
        self._progress = progress
        self._confirms_exit = confirms_exit
        self._parked: dict[int, Connection] = {}  # to the ranks that `rank N` has left, by process id
        self._last_line = ""
        self._local: Output | None = None  # the last answer, if it was made in this process
        self._known_state: State | None = None  # set while only this client's next request can change the state

    @property
    def job(self) -> Job:
        return self.connection.job

    def move_to(self, job: Job, screen: Screen) -> StopEvent:
        """Go on at another process. One that is left paused stays so, until a command resumes the job."""
        connection = self._parked.pop(job.pid, None) or Connection(job)
        self._parked[self.job.pid] = self.connection
        self.connection, self.has_detached, self.has_job_ended = connection, False, False
        return self.open_stop(screen)

    def wait_for_stop(self, pause_on_ctrl_c: bool = True) -> bool:
        """Call when the state is RUNNING or EXITING. True if `open_stop` has something to show."""
        if self.has_detached or self.state() is State.EXITING:
            return False
        if not self._ask(True, "wait", progress=self._progress):
            if not pause_on_ctrl_c:
                raise KeyboardInterrupt
            self._ask(None, "interrupt")
            self._ask(None, "wait", progress=lambda *_: self._progress("Pausing at the next step", 0, None))
        return not self.has_job_ended

    def detach(self) -> None:
        if not self.has_detached:
            self.has_detached, self._known_state = True, State.RUNNING
            self._parked[self.job.pid] = self.connection
            self._leave_parked()

    def _leave_parked(self) -> None:
        while self._parked:
            with self._parked.popitem()[1] as connection, suppress(TfdbgError):
                connection.request("detach", timeout=_DETACH_SECONDS)

    def state(self) -> State:
        if self.has_job_ended:
            return State.EXITING
        state: State = self._known_state or self._ask(State.EXITING, "state")
        return state

    def open_stop(self, screen: Screen) -> StopEvent:
        self._local = self._known_state = None
        try:
            event: StopEvent = self._request("open_stop", screen, progress=self._progress)
        except TfdbgError as error:
            return StopEvent(self.title(), self._answer_here(failure(error)))
        return event

    def execute(self, line: str, screen: Screen) -> Answer:
        name, *words = line.split() or [""]
        last_line, self._last_line, self._local = self._last_line, line.strip(), None
        try:
            if name == "detach" and not words:
                self.detach()
                return self._answer_here(Output())
            if self._confirms_exit and self._last_line in ("exit", "quit", "q") and last_line != self._last_line:
                text = f"{name} ends the job. Type it again to do so, or detach to let the job go on."
                return self._answer_here(Output([RichLine(Span(text, Style.WARNING))]))
            if name in self.local_commands and not self._request("has_command", name):
                made = self.local_commands[name](words, screen)
                return made if isinstance(made, Answer) else self._answer_here(made)
            answer: Answer
            answer, state = self._request("run_line", line, screen, progress=self._progress)
        except TfdbgError as error:
            return self._answer_here(failure(error))
        self._known_state = None if state in (State.ATTACHED, State.STOPPED, State.PAUSED) else state
        if self._known_state:
            self._leave_parked()
        return self._answer_here(Output()) if self._known_state else answer

    def _switch_rank(self, words: list[str], screen: Screen) -> Output | Answer:
        if len(words) != 1 or not words[0].isdecimal():
            raise BadArguments("Give the rank to switch to, as in: rank 1")
        try:
            job = jobs.with_rank(self.job, int(words[0]))
        except BadInput:
            if self.job.board is None:
                raise
            answer: Answer = self._request("run_line", f"rank {words[0]}", screen)[0]  # it knows of other machines
            return answer
        return (self.open_stop(screen) if job.pid == self.job.pid else self.move_to(job, screen)).answer

    def title(self) -> RichLine:
        title: RichLine = self._ask(RichLine(f"tfdbg │ {self.job.name}"), "title")
        return title

    def lines(self, start: int, stop: int) -> list[RichLine]:
        return list(self._local.lines[start:stop] if self._local else self._ask([], "lines", start, stop))

    def succeeded(self) -> bool:
        return self._local.ok if self._local else bool(self._ask(True, "succeeded"))

    def as_json(self, command: str) -> str:
        if self._local is None:
            try:
                return str(self._request("as_json", command))
            except TfdbgError as error:
                self._local = failure(error)
        text = "\n".join(line.text for line in self._local.lines)
        return dumps({"command": command, "ok": self._local.ok, "text": text, "data": self._local.data})

    def complete(self, line: str, cursor: int) -> Completions:
        completions: Completions = self._ask(Completions(cursor), "complete", line, cursor)
        return completions

    def page(self) -> PageView:
        page: PageView = self._ask(_NO_PAGE, "page")
        return page

    def page_lines(self, start: int, stop: int) -> list[RichLine]:
        return list(self._ask([RichLine()] * (stop - start), "page_lines", start, stop))

    def scroll(self, top: int, left: int) -> None:
        self._ask(None, "scroll", top, left)

    def lay_out(self, screen: Screen) -> bool:
        return bool(self._ask(False, "lay_out", screen))

    def settings(self) -> DisplaySettings:
        settings: DisplaySettings = self._ask(DisplaySettings(False, []), "settings")
        return settings

    def _answer_here(self, output: Output) -> Answer:
        self._local = output
        return Answer(len(output.lines), False, None, None, None)

    def _request(self, name: str, *arguments: object, progress: ProgressSink | None = None) -> Any:
        try:
            return self.connection.request(name, *arguments, progress=progress)
        except ConnectionLost:
            self.has_job_ended = True
            raise ConnectionLost(_ENDED) from None

    def _ask(self, without_job: object, name: str, *arguments: object, progress: ProgressSink | None = None) -> Any:
        """As `_request`, but if the job has ended or been left, the answer is `without_job`."""
        if not self.has_detached:
            with suppress(ConnectionLost):
                return self._request(name, *arguments, progress=progress)
        return without_job
