"""Has every rank skip or retry a held step when one of them does, so that their weights stay the same.

Each rank posts what it has done with the step, and acts on the others' posts. A retry ends in an all-reduce of the new
gradients. The other ranks start theirs only when the first rank has come that far, so none waits there for a person.
"""

import time
from dataclasses import asdict, dataclass, replace
from typing import Any

from tfdbg_cli.analysis.ranks.hangs import ranks_named
from tfdbg_cli.app.ranks.job import Job
from tfdbg_cli.app.ranks.waiting import POLL_SECONDS, needs_others
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import Stop
from tfdbg_cli.recording.rank_state import Activity
from tfdbg_cli.trace.run import PendingUpdate

_PATIENCE_SECONDS = 60  # how long a rank that is still at work gets to come to the stop


@dataclass(frozen=True)
class _Post:
    edge: list[int]  # identifies the step; `gate.py` says how it is counted
    rank: int
    is_held: bool = True
    has_prompt: bool = False  # a rank at the prompt does not read the board, so it cannot join a retry
    is_skipped: bool = False
    leads_retry: bool = False  # it has begun a retry, so the others must stay until it goes on
    passes: int = 0  # the retries that have come as far as the all-reduce


class SharedStep:
    """The debugger's `OtherRanks`."""

    def __init__(self, job: Job, debugger: Debugger) -> None:
        self._job, self._debugger = job, debugger
        self._own = _Post([], 0, is_held=False)

    def stopped(self, edge: tuple[int, int]) -> None:
        """Call at the start of every stop."""
        run = self._debugger.live_run
        if run and run.pending and self._own.edge != list(edge):
            self._own = _Post(list(edge), self._job.monitor.place.rank or 0)
            run.pending.before_sharing = self._count_pass
            self._post()

    @property
    def is_retrying(self) -> bool:
        return self._own.is_held and (self._debugger.must_rewind or self._debugger.stop is not Stop.RUN_END)

    def note_prompt(self, has_prompt: bool) -> None:
        self._post(has_prompt=has_prompt)

    def note_skip(self) -> None:
        self._post(is_skipped=True)

    def note_retry(self) -> None:
        self._post(leads_retry=True)

    def note_going_on(self) -> None:
        self._post(leads_retry=False)

    def follow_skip(self) -> None:
        """For a rank that is at a stop, so that its screens show the step as skipped."""
        if not (self._own.is_skipped or self.is_retrying) and any(other.is_skipped for other in self._others()):
            self._debugger.drop_update()

    def is_asked_to_retry(self) -> bool:
        return any(other.passes > self._own.passes for other in self._others())

    def is_needed(self) -> bool:
        return any(other.leads_retry and other.is_held for other in self._others())

    def leave(self, pending: PendingUpdate, edge: tuple[int, int]) -> None:
        """Call just before the update is made, whether or not this rank has stopped."""
        if any(other.is_skipped for other in self._others()):
            pending.drop()
        self._post(is_held=False)
        self._own = replace(self._own, edge=list(edge))  # a stop that comes now is too late to hold the step

    def refusal(self, is_retry: bool) -> str | None:
        began = time.time()
        while True:
            states, others = self._job.board.states(), self._others()
            held = {post.rank for post in (self._own, *others) if post.is_held}
            absent = set(range(self._job.monitor.place.world_size or 1)) - held
            is_coming = any(
                state.rank in absent and state.activity is Activity.RUNNING and not needs_others(state, began)
                for process, state in states.items()
                if process != self._job.process and self._job.board.living([process])
            )
            if not is_coming or time.time() - began > _PATIENCE_SECONDS:
                break
            time.sleep(POLL_SECONDS)
        if absent:
            return (
                f"The update was not held on {ranks_named(absent)}, so the ranks would end up with different weights."
            )
        if is_retry and (busy := [other.rank for other in others if other.has_prompt]):
            return f"Only the rank that has the job's prompt can ask them to. (rank {busy[0]} goes there)"
        return None

    def _others(self) -> list[_Post]:
        """The posts of the other ranks that have stopped at the same step."""
        if not self._own.is_held:
            return []
        posts = {process: _Post(**fields) for process, fields in self._job.board.posts("step").items()}
        living = self._job.board.living(posts)
        return [
            post if process in living else replace(post, is_held=False)
            for process, post in posts.items()
            if process != self._job.process and post.edge == self._own.edge
        ]

    def _count_pass(self) -> None:
        self._debugger.is_joining_retry = False
        self._post(passes=self._own.passes + 1)

    def _post(self, **changes: Any) -> None:
        if self._own.is_held:
            self._own = replace(self._own, **changes)
            self._job.board.post("step", asdict(self._own))
