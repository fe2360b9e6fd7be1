"""This process's part in its job, for as long as a command runs a script."""

import os
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TextIO

from tfdbg_cli.analysis.ranks.hangs import find_hang
from tfdbg_cli.app.attach import host
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.ranks.board import Board, by_rank, job_name
from tfdbg_cli.app.ranks.monitor import Monitor
from tfdbg_cli.core.collective import Store
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import STALL_SECONDS, RankState
from tfdbg_cli.recording.state_files import SECONDS_BETWEEN_STATES

if TYPE_CHECKING:
    from tfdbg_cli.debugger import Debugger
    from tfdbg_cli.recording.recorder import FlightRecorder
    from tfdbg_cli.shell.output import Output, Screen
    from tfdbg_cli.ui.frontend import Frontend

FOLLOWED_VARIABLE = "TFDBG_FOLLOWED"  # names the board, in a rank that a watched script has started
_NOTICE_SECONDS = 30  # how long ranks wait before the job's log says why

_jobs: list["Job"] = []


class Prompt(Protocol):
    """What the ranks need of `app.session.Session`, which states the contracts."""

    frontend: "Frontend"
    first_page: "Callable[[Debugger, Screen], Output] | None"

    @property
    def is_lent(self) -> bool: ...

    def offer_stop(self, seconds: float) -> None: ...

    def interact(self) -> None: ...

    def release(self) -> None: ...


def current_job() -> "Job | None":
    """None in a fork, and unless this process exists to run a script under a tfdbg command."""
    return _jobs[-1] if _jobs and _jobs[-1].process == os.getpid() else None


@contextmanager
def joined() -> Iterator["Job"]:
    job = Job(os.environ.pop(FOLLOWED_VARIABLE, None))
    _jobs.append(job)

    def disconnect(status: int) -> int:
        job.board.disconnect()
        return status

    try:
        with ending.if_cut_off(disconnect):
            yield job
    finally:
        _jobs.remove(job)
        if job.process == os.getpid():
            job.leave()


class Job:
    def __init__(self, parents_board: str | None) -> None:
        self.process = os.getpid()
        self.is_followed = parents_board is not None  # a watched script started this process, and answers for it
        self.is_launcher = False  # it has started ranks, and is not one of them
        self.children: list[int] = []  # the process ids of the ranks that it has started
        self.before_first_child: list[Callable[[RankInfo], None]] = []  # each is told this process's own place
        self.session: Prompt | None = None  # if the command has a prompt of its own
        self.prompt_stream: TextIO | None = None  # where a child's prompt must print, if not to standard output
        self.board = Board(parents_board or job_name(), time.time())
        self.monitor = Monitor()
        self._shares_board = self.monitor.place.world_size != 1  # a launcher such as torchrun started it, with others
        self._has_siblings = self._shares_board
        self._has_named_hang = False
        self.monitor.listeners += [self._post, self._name_hang]
        if not self.is_alone:
            self.monitor.report()
        self.monitor.start()

    @property
    def is_alone(self) -> bool:
        return not (self.is_followed or self._has_siblings or self.children)

    def share_store(self, store: Store | None) -> None:
        """Called with the store when the program has set up its ranks, and with None just before it does so."""
        if os.getpid() != self.process:
            return
        self.board.disconnect_for_new_store()
        if store and store.world_size > 1:
            self._has_siblings = True
            self.monitor.place = replace(self.monitor.place, rank=store.rank, world_size=store.world_size)
            self.board.post_state(self.monitor.state())
            self.board.connect(store)

    def catch_up_with_commands(self, is_closing: bool = False) -> None:
        """Go on from where the rank that last had the prompt left off. That rank answers its own last command."""
        left = [(when, process, work) for process, (when, work) in self.board.posts("commands").items()]
        if self.session and left and max(left)[1] != self.process:
            self.session.frontend.take_over([[]] if is_closing else max(left)[2])

    def states(self) -> dict[int, RankState]:
        """By process. This process's own is taken now."""
        states = self.board.states()
        if not self.is_launcher:
            states[self.process] = self.monitor.state()
        return states

    def rank_states(self) -> list[RankState]:
        return by_rank(self.states())

    def starting_child(self) -> None:
        """Call before each rank is started. Lightning sets this process's own variables just before it does so."""
        if not self.children:
            place = self.monitor.place = RankInfo.of_this_process()
            self.is_launcher = place.rank is None
            if self.is_launcher:
                self.board.withdraw("state")
                host.close_socket()  # so that attaching to this process leads to its ranks
            host.describe_job(identity=self.board.name, rank=place.rank, world_size=place.world_size)
            for callback in self.before_first_child:
                callback(place)
            self.before_first_child.clear()

    def record_states(self, recorder: "FlightRecorder") -> None:
        """Write this rank's state into its recording: every few seconds, and whenever it stalls or goes on."""
        written: RankState | None = None

        def write(state: RankState) -> None:
            nonlocal written
            if self.is_launcher or state is written:
                return
            if written:
                is_due = state.time - written.time >= SECONDS_BETWEEN_STATES or _outline(state) != _outline(written)
            elif self.is_alone and state.world_size == 1:
                is_due = self.monitor.runs > 0 and state.stalled >= SECONDS_BETWEEN_STATES
            else:
                is_due = True
            if is_due:
                recorder.write_state(state)
                written = state

        self.monitor.listeners.append(write)
        self.before_first_child.append(recorder.make_way)

    def program_ended(self, status: int, error: BaseException | None = None) -> None:
        if os.getpid() != self.process:  # a fork has run on to the script's end
            return
        self.monitor.program_ended(status, error)
        self.board.withdraw("edge")
        self.monitor.report()

    def leave(self) -> None:
        self.monitor.stop()
        self.monitor.listeners.clear()
        self.board.disconnect()
        if self.is_followed or self._shares_board:
            self.board.remove_abandoned()
        else:
            self.board.remove()

    def _post(self, state: RankState) -> None:
        if self.is_launcher:
            self.board.withdraw("state")
        elif not self.is_alone or host.this_job():  # alone, only an attached client would read it
            self.board.post_state(state)

    def _name_hang(self, state: RankState) -> None:
        """Of the ranks that wait, the lowest says once what they wait for. The job may yet go on, so it is left to."""
        if state.collective is None or state.stalled < _NOTICE_SECONDS:
            self._has_named_hang = False
        elif not self._has_named_hang:
            self._has_named_hang = True
            states = self.rank_states()
            lowest = next((other.rank for other in states if other.collective), None)
            if lowest == state.rank and (hang := find_hang(states)):
                culprit = hang.culprits[0]
                where = (
                    f" Rank {culprit.rank} is at {culprit.frame.file}:{culprit.frame.line}." if culprit.frame else ""
                )
                print_to_stderr(f"tfdbg: {hang.cause.text}.{where}")


def _outline(state: RankState) -> object:
    """What is worth a write when it changes."""
    if state.stalled < STALL_SECONDS:
        return state.activity
    return state.activity, state.collective, state.frame if state.stalled < SECONDS_BETWEEN_STATES else None
