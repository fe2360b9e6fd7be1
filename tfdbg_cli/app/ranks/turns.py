"""Gives a job's one prompt to the rank at fault. The other ranks that have stopped do as that one does."""

import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import asdict, dataclass, replace
from enum import IntEnum, StrEnum, auto

from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.app.attach import host
from tfdbg_cli.app.ranks.board import is_alive, is_elsewhere
from tfdbg_cli.app.ranks.job import Job, Prompt
from tfdbg_cli.app.ranks.shared_step import SharedStep
from tfdbg_cli.app.ranks.waiting import POLL_SECONDS, needs_others
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.controller import UserInterface
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.trace.control import Level

_GRACE_SECONDS = 5  # how long the other ranks get to stop too
_PATIENCE_SECONDS = 60  # how long they get if this rank's fault came from one of them


class Outcome(StrEnum):
    """What the rank that has the prompt has done with it."""

    TAKEN = auto()
    SWITCH = auto()
    RESUME = auto()
    DETACH = auto()
    EXIT = auto()


class _Claim(IntEnum):
    """The lowest gets the prompt."""

    OWN_FAULT = auto()
    NO_FAULT = auto()
    OTHERS_FAULT = auto()


@dataclass(frozen=True)
class Turn:
    outcome: str
    time: float
    process: int  # the one that had the prompt or, for a switch, the one that is to have it
    claim: int


def _is_held(state: RankState, since: float) -> bool:
    """An older state may tell of a pause that is over."""
    return state.activity is Activity.PAUSED and state.time > since


class Turns:
    def __init__(self, job: Job, debugger: Debugger, interface: UserInterface, step: SharedStep) -> None:
        self._job, self._debugger, self._interface, self._step = job, debugger, interface, step
        self._joined_retry_at: float | None = None  # the start of the stop that this rank left to join a retry
        self._owes_turn = False  # a command has resumed this rank, but the others must stay until its retry is over
        self._claim = _Claim.NO_FAULT
        self._was_shown = False  # this stop has had the prompt
        self._next_process: int | None = None
        self._followed: Turn | None = None
        self._pointed_to: Turn | None = None

    def latest(self) -> Turn | None:
        turns = (
            replace(Turn(**fields), process=poster) if is_elsewhere(poster) else Turn(**fields)
            for poster, fields in self._job.board.posts("turn").items()
        )
        return max(turns, key=lambda turn: turn.time, default=None)

    def follow(self) -> Outcome | None:
        """For a rank that is not at a stop. Returns EXIT if it is to end, and SWITCH if it is to take the prompt."""
        turn = self.latest()
        if turn is None or turn.outcome == Outcome.EXIT:
            return Outcome.EXIT if turn else None
        is_mine = turn.process == self._job.process
        if turn.outcome == Outcome.DETACH and not is_mine and turn != self._followed and self._job.session:
            self._followed = turn
            self._debugger.resume(StopCondition.detached())
        return Outcome.SWITCH if turn.outcome == Outcome.SWITCH and is_mine else None

    def stop(self) -> Outcome | None:
        """See a stop through, until the program is resumed. Returns EXIT if another rank has ended the job."""
        session, debugger, board = self._job.session, self._debugger, self._job.board
        self._claim, self._was_shown, self._owes_turn = _claim_of(debugger), False, False
        began, self._joined_retry_at = self._joined_retry_at or time.time(), None
        if session is None or session.is_lent:
            self._interact(self._interface.interact)
            return None
        is_first_stop = debugger.stop is Stop.RUN_START and debugger.run.number == 1 and debugger.reason is None
        board.post("claim", [self._claim, debugger.run.step or 0, self._job.monitor.place.rank or 0])
        self._job.monitor.report()
        try:
            while debugger.paused:
                turn = self.latest()
                if turn and turn.outcome == Outcome.EXIT:
                    return Outcome.EXIT
                self._step.follow_skip()
                if self._step.is_asked_to_retry():
                    self._joined_retry_at = began
                    debugger.join_retry()
                    break
                if turn and (is_first_stop or turn.time > began) and self._goes_on_with(turn):
                    break
                if self._is_my_turn(turn, began, is_first_stop) and board.take_lock():
                    try:
                        if self.latest() == turn and board.is_first_to_ask(f"prompt after {turn and turn.time}"):
                            self._take_prompt(session, turn)
                            began, is_first_stop = time.time(), False
                    finally:
                        board.release_lock()
                else:
                    self._point_to_prompt(turn, session)
                    self._wait(session)
        finally:
            board.withdraw("claim")
        return None

    def leave_step(self) -> None:
        """Call just before a held step's update is made."""
        if self._owes_turn:
            self._post_resumed()
        self._owes_turn, self._joined_retry_at = False, None

    def _point_to_prompt(self, turn: Turn | None, session: Prompt) -> None:
        """If the prompt has opened on another machine, this machine's lowest rank says so, once."""
        if turn and turn.outcome == Outcome.TAKEN and is_elsewhere(turn.process) and turn != self._pointed_to:
            self._pointed_to = turn
            states = self._job.states()
            holder, own = states.get(turn.process), states[self._job.process]
            if (
                holder
                and holder.elsewhere
                and all(other.elsewhere or other.rank >= own.rank for other in states.values())
            ):
                session.frontend.notify(f"The job is paused at rank {holder.rank}, on {holder.elsewhere[0]}.")

    def _wait(self, session: Prompt) -> None:
        """A client may attach to this rank meanwhile. Ctrl-C at a terminal is meant for the prompt."""
        session.release()
        with suppress(*([KeyboardInterrupt] if session.frontend.can_take_commands else [])):
            self._interact(lambda: session.offer_stop(5 * POLL_SECONDS))

    def _goes_on_with(self, turn: Turn) -> bool:
        """Resume if the rank that had the prompt has. A fault of this rank's own is not passed over unseen."""
        may_pass = self._was_shown or self._claim > _Claim.OWN_FAULT or turn.claim == _Claim.OWN_FAULT
        if turn.outcome == Outcome.DETACH:
            self._debugger.resume(StopCondition.detached())
        elif turn.outcome == Outcome.RESUME and may_pass:
            is_harmed = self._claim != _Claim.NO_FAULT and self._debugger.skipped_run is None
            self._debugger.resume(replace(StopCondition.until_fault(), passes_faults=is_harmed))
        return not self._debugger.paused

    def _is_my_turn(self, turn: Turn | None, began: float, is_first_stop: bool) -> bool:
        job = self._job
        is_mine = turn is not None and turn.process == job.process
        if turn and turn.outcome in (Outcome.SWITCH, Outcome.TAKEN) and job.board.living([turn.process]):
            return is_mine
        if is_mine and self._claim < _Claim.OTHERS_FAULT:
            return True
        states, claims = job.board.states(), job.board.posts("claim")
        living = job.board.living({*states, *claims})
        others = {
            process: state
            for process, state in states.items()
            if process in living and process != job.process and state.activity in (Activity.RUNNING, Activity.PAUSED)
        }
        if is_first_stop:
            rank = job.monitor.place.rank or 0
            return all(state.rank > rank or needs_others(state, began) for state in others.values())
        claims = {process: claim for process, claim in claims.items() if process in living}
        has_settled = all(
            process in claims or _is_held(state, began) or needs_others(state, began)
            for process, state in others.items()
        )
        limit = _PATIENCE_SECONDS if self._claim is _Claim.OTHERS_FAULT else _GRACE_SECONDS
        is_best = min(claims, key=claims.__getitem__, default=job.process) == job.process
        return is_best and (has_settled or time.time() - began > limit)

    def _take_prompt(self, session: Prompt, turn: Turn | None) -> None:
        from tfdbg_cli.handlers.ranks.commands import ranks  # a job with no prompt loads no commands

        debugger, board = self._debugger, self._job.board
        self._post(Outcome.TAKEN)
        self._was_shown = True
        self._job.catch_up_with_commands()
        if turn and turn.outcome == Outcome.SWITCH:
            session.first_page = ranks.function
        debugger.switch_rank, self._next_process = self._switch, None
        host.describe_job(has_prompt=True)
        self._step.note_prompt(True)
        try:
            self._interact(session.interact, lambda: board.post("commands", [time.time(), session.frontend.unfinished]))
        finally:
            debugger.switch_rank = None
            host.describe_job(has_prompt=False)
            self._step.note_prompt(False)

    def _interact(self, interact: Callable[[], object], on_leaving: Callable[[], object] | None = None) -> None:
        """Run commands, and tell the other ranks what they led to."""
        debugger = self._debugger
        try:
            interact()
        finally:
            if on_leaving:
                on_leaving()
            if debugger.exiting:
                self._post(Outcome.EXIT)
            elif self._next_process:
                self._interface.release()
                debugger.paused = True
                self._job.monitor.report()
                self._post(Outcome.SWITCH, self._next_process)
                self._next_process = None
            elif not debugger.paused and self._step.is_retrying:
                self._owes_turn = True
            elif not debugger.paused:
                self._post_resumed()

    def _post_resumed(self) -> None:
        self._post(Outcome.DETACH if self._debugger.stop_condition.level is Level.UNWATCHED else Outcome.RESUME)

    def _switch(self, rank: int) -> bool:
        """Leave the prompt, so that this rank gets it. False if it has it already."""
        began = time.time()
        while True:
            states = {process: state for process, state in self._job.states().items() if not is_elsewhere(process)}
            process = max((process for process in states if states[process].rank == rank), key=is_alive)
            state = states[process]
            if process == self._job.process:
                return False
            if _is_held(state, began):
                self._next_process, self._debugger.paused = process, False
                return True
            if state.activity in (Activity.ENDED, Activity.FAILED) or time.time() - began > _GRACE_SECONDS:
                where = f"is inside {state.collective.name}" if state.collective else "is not at a step's edge"
                raise Unsupported(f"Rank {rank} {where}, so it cannot take the prompt. (ranks shows where it is)")
            time.sleep(POLL_SECONDS)

    def _post(self, outcome: Outcome, process: int | None = None) -> None:
        self._job.board.post("turn", asdict(Turn(outcome, time.time(), process or self._job.process, self._claim)))


def _claim_of(debugger: Debugger) -> _Claim:
    finding = debugger.fault() if debugger.stop is Stop.RUN_END else None
    if finding is None:
        return _Claim.NO_FAULT
    was_sent = bool(finding.origins) and finding.origins[0].cause.code is CauseCode.OTHER_RANK
    return _Claim.OTHERS_FAULT if was_sent else _Claim.OWN_FAULT
