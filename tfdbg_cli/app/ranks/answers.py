"""Brings the answers of a job's processes to one of them, the speaker, which prints for all.

The speaker is the process that started the ranks or, under a launcher such as torchrun, the lowest rank. Its
main thread may be stuck, waiting for the very rank that has found a fault, so its monitor's thread can speak too.
"""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.ranks.board import by_rank, is_elsewhere
from tfdbg_cli.app.ranks.job import Job
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.recording.rank_state import STALL_SECONDS, RankState

_SPOKEN = "spoken"  # the speaker's reason for leaving, which tells other machines that the answer is out
_POLL_SECONDS = 0.05
_GRACE_SECONDS = 5  # how long the other ranks get, once one has the cause
_PATIENCE_SECONDS = 60  # how long they get if none has, and how long a rank may stall after the speaker has ended


@dataclass(frozen=True)
class Answer:
    content: dict[str, Any]  # the command's own JSON
    ends_job: bool = False  # the program cannot go on
    has_cause: bool = False  # no other rank is needed to say why
    rank: int | None = None  # None for a launcher
    time: float = 0.0


# Prints the job's answer and returns its exit status. It is given the answers, and the states of all the ranks.
Speak = Callable[[Sequence[Answer], Sequence[RankState]], int]


class Answers:
    """Make it before the program starts, and call `give` when this process has its answer."""

    def __init__(self, job: Job, speak: Speak) -> None:
        self._job, self._speak = job, speak
        self._own: Answer | None = None
        self._status: int | None = None
        self._speaking = threading.Lock()
        job.monitor.listeners.append(self._speak_for_stuck_program)

    def give(self, content: dict[str, Any], status: int, *, ends_job: bool, has_cause: bool) -> int:
        """Returns this process's exit status: the job's for the speaker, and `status` for any other."""
        job = self._job
        state = job.monitor.state()
        own = self._own = Answer(content, ends_job, has_cause, None if job.is_launcher else state.rank, state.time)
        if not job.board.post("answer", asdict(own)):
            return self._speak([own], [state])
        deadline = time.monotonic() + 2 * _PATIENCE_SECONDS
        while not self._is_spoken_for():
            if self._is_speaker() and not self._is_spoken_for():  # a speaker that has just left has spoken
                if (spoken := self._speak_if_ready()) is not None:
                    return spoken
            elif not ends_job or time.monotonic() > deadline:
                break
            time.sleep(_POLL_SECONDS)  # if this process failed now, the launcher would end the speaker too
        if has_cause and self._is_spoken_for_elsewhere():
            print_to_stderr(f"tfdbg: Rank {state.rank} has failed. The job's answer is in the output of rank 0.")
        return status if self._status is None else self._status

    def _speak_for_stuck_program(self, state: RankState) -> None:
        job = self._job
        if self._own or job.is_alone or job.is_followed:
            return
        has_news = any(answer.ends_job for answer in self._answers().values())
        if has_news and self._is_speaker() and not self._is_spoken_for() and self._speak_if_ready() is not None:
            ending.cut_off(self._status or 0)

    def _answers(self) -> dict[int, Answer]:
        return {process: Answer(**fields) for process, fields in self._job.board.posts("answer").items()}

    def _is_spoken_for(self) -> bool:
        board = self._job.board
        is_covered = any(self._job.process in covered for covered in board.posts("spoken").values())
        return is_covered or self._is_spoken_for_elsewhere()

    def _is_spoken_for_elsewhere(self) -> bool:
        return _SPOKEN in self._job.board.posts("left").values()

    def _is_speaker(self) -> bool:
        job = self._job
        if job.is_followed or job.is_launcher:
            return job.is_launcher and not job.is_followed
        states = job.states()
        # A process that has started this machine's other ranks gives way only to a lower rank elsewhere.
        rivals = [process for process in job.board.living(states) if is_elsewhere(process) or not job.children]
        return min([job.process, *rivals], key=lambda process: (states[process].rank, process)) == job.process

    def _speak_if_ready(self) -> int | None:
        job = self._job
        with self._speaking:
            if self._status is not None:
                return self._status
            states = job.states()
            living = job.board.living({*states, *job.children})
            answers = self._answers()  # read last, since a process posts its answer before it ends
            if not _is_ready([states.get(process) for process in living if process not in answers], answers, job):
                return None
            self._status = self._speak(sorted(answers.values(), key=lambda answer: answer.time), by_rank(states))
            job.board.disconnect(_SPOKEN)
            if job.children and any(process != job.process for process in living) and _any_ends_job(answers):
                job.leave()
                ending.cut_off(self._status)
            job.board.post("spoken", [*states, *answers])
            return self._status


def _any_ends_job(answers: dict[int, Answer]) -> bool:
    return any(answer.ends_job for answer in answers.values())


def _is_ready(unanswered: list[RankState | None], answers: dict[int, Answer], job: Job) -> bool:
    """Whether to wait no longer for the ranks that have not answered. One that has no state yet is None."""
    if not unanswered:
        return True
    if all(state and state.collective and state.stalled >= STALL_SECONDS for state in unanswered):
        return True
    now = time.time()
    for answer in answers.values():
        if answer.ends_job and now - answer.time > (_GRACE_SECONDS if answer.has_cause else _PATIENCE_SECONDS):
            return True
    own = answers.get(job.process)
    is_stuck = all(state is None or max(state.stalled, state.silent) > _PATIENCE_SECONDS for state in unanswered)
    return own is not None and is_stuck and now - own.time > _PATIENCE_SECONDS
