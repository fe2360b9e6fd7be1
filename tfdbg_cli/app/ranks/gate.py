"""Holds the other ranks at a step's edge while one is paused, so that none waits in a collective and times out.

The paused rank posts the edge at which the others are to wait. It uses none of the job's collectives.
"""

import os
import time
from dataclasses import replace
from typing import NoReturn

from tfdbg_cli.app.attach import host
from tfdbg_cli.app.launcher import ending, interrupts
from tfdbg_cli.app.ranks.job import Job
from tfdbg_cli.app.ranks.monitor import MonitoredObserver
from tfdbg_cli.app.ranks.shared_step import SharedStep
from tfdbg_cli.app.ranks.turns import Outcome, Turns
from tfdbg_cli.app.ranks.waiting import POLL_SECONDS, needs_others
from tfdbg_cli.debugger.controller import Controller
from tfdbg_cli.debugger.stop_condition import Stop
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan, Rewind
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run, RunKind

_EXIT_SECONDS = 5  # how long a rank gets to end by itself, after `exit` on another


def as_rank(job: Job, attachment: Attachment) -> Attachment:
    """The attachment to give the adapters, so that the job hears of every run. Call just before the program starts."""
    host.describe_job(board=job.board.name, **({"identity": job.board.name} if job.is_followed else {}))
    observer = attachment.observer
    if isinstance(observer, Controller):
        observer.debugger.rank_states = job.rank_states
        observer = Gate(job, observer)
    return replace(attachment, observer=MonitoredObserver(observer, job.monitor))


class Gate:
    """Stands on both sides of a controller: as the `Observer` before it, and as its `UserInterface`."""

    def __init__(self, job: Job, controller: Controller) -> None:
        self._job, self._controller, self._debugger = job, controller, controller.debugger
        self._interface, controller.interface = controller.interface, self
        self._step = self._debugger.other_ranks = SharedStep(job, self._debugger)
        self._turns = Turns(job, self._debugger, self._interface, self._step)
        # An edge is the number of training steps so far, and of other runs since. One rank may evaluate alone.
        self._edge = (0, 0)
        self._last_counted = 0  # a run that is stepped through again finishes twice
        self._has_posted = self._is_holding = False
        job.monitor.is_paused = lambda: self._debugger.paused or self._is_holding
        job.monitor.listeners.append(self._end_if_stranded)

    def run_starting(self, run: Run) -> Plan:
        job, controller = self._job, self._controller
        if job.is_alone or self._debugger.paused or os.getpid() != job.process:
            return controller.run_starting(run)
        stop_condition = self._debugger.stop_condition
        stops_anyway = stop_condition.at_start and not stop_condition.unwatched_runs
        is_agreed = stops_anyway or (job.board.has_been_paused() and self._hold(at_end=False)) or self._has_posted
        # The others may be in this step already, so a stop that they do not expect is put off until the next.
        controller.defers_interrupt = not is_agreed
        plan = controller.run_starting(run)
        if controller.interrupted or self._debugger.stop_condition.level > Level.CHECK:
            # While a person steps through the run, the others wait here until its first collective needs them.
            is_stepping = self._debugger.stop_condition.at_node is not None
            edge = self._edge if is_stepping else (self._edge[0], self._edge[1] + 1)
            self._post(edge, at_end=plan.level > Level.CHECK and self._debugger.stop_condition.level > Level.CHECK)
        else:
            self._withdraw()
        return plan

    def node_finished(self, run: Run, execution: Execution) -> None:
        self._controller.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        if run.number > self._last_counted:
            steps, others = self._edge
            self._edge = (steps + 1, 0) if run.kind is RunKind.TRAINING else (steps, others + 1)
            self._last_counted = run.number
        self._controller.run_finished(run)
        job = self._job
        if job.is_alone or self._debugger.paused or os.getpid() != job.process:
            return
        if run.pending:
            self._turns.leave_step()
            self._stay_for_retries()
            self._step.leave(run.pending, self._edge)
        if run.error:
            return
        # A program may call a collective between two steps, to log its loss. A rank paused before it holds the rest.
        if self._has_posted:
            self._post(self._edge, at_end=False)
        if job.board.has_been_paused() and self._hold(at_end=True):
            self._controller.pause_after(run)
            if self._has_posted:
                self._post(self._edge, at_end=False)

    def interact(self) -> None:
        if self._job.is_alone:
            self._interface.interact()
            return
        if self._debugger.stop is not Stop.NODE or not self._has_posted:
            self._post(self._edge, at_end=self._debugger.stop is not Stop.RUN_START)
        self._step.stopped(self._edge)
        try:
            if self._turns.stop() is Outcome.EXIT:
                self._exit()
        finally:
            if self._debugger.exiting or self._debugger.stop_condition.level <= Level.CHECK:
                self._withdraw()

    def progress(self, label: str, done: int, total: int | None) -> None:
        self._interface.progress(label, done, total)

    def release(self) -> None:
        self._interface.release()

    def _stay_for_retries(self) -> None:
        """This rank has been resumed, but another may still need its gradients, or may skip the step after all."""
        self._step.note_going_on()
        try:
            while self._step.is_needed():
                if self._step.is_asked_to_retry():
                    raise Rewind
                if self._turns.follow() is Outcome.EXIT:
                    self._exit()
                self._is_holding = True
                time.sleep(POLL_SECONDS)
        finally:
            self._is_holding = False

    def _hold(self, at_end: bool) -> bool:
        """Wait for as long as another rank asks. True if this one is to stop here, as the others have."""
        began = time.time()
        try:
            while True:
                outcome = self._turns.follow()
                if outcome is Outcome.EXIT:
                    self._exit()
                if outcome is Outcome.SWITCH:
                    self._controller.interrupted = True
                    return True
                if not self._is_asked_to_wait(began, at_end):
                    return False
                if self._controller.interrupted:  # a client has attached to this rank
                    return True
                if not self._is_holding:
                    self._is_holding = True
                    self._withdraw()  # or two ranks could wait for each other
                    self._controller.release_terminal()
                    self._job.monitor.report()
                time.sleep(POLL_SECONDS)
        finally:
            self._is_holding = False

    def _is_asked_to_wait(self, since: float, at_end: bool) -> bool:
        board = self._job.board
        asking = [
            process
            for process, (edge, holds_at_end) in board.posts("edge").items()
            if tuple(edge) <= self._edge and (holds_at_end or not at_end)
        ]
        living = board.living(asking) - {self._job.process}
        states = board.states(living) if living else {}
        return any(process not in states or not needs_others(states[process], since) for process in living)

    def _post(self, edge: tuple[int, int], at_end: bool) -> None:
        """With `at_end`, the others wait at the end of the run before that edge. Otherwise, at the next one's start."""
        self._has_posted = True
        self._job.board.post("edge", [edge, at_end])
        self._job.board.mark_paused()

    def _withdraw(self) -> None:
        if self._has_posted:
            self._has_posted = False
            self._job.board.withdraw("edge")

    def _exit(self) -> NoReturn:
        self._debugger.exiting = True
        request = SystemExit(0)
        interrupts.stop_program(request)
        raise request

    def _end_if_stranded(self, state: RankState) -> None:
        """A rank that is stuck when the job is ended would never come to an edge."""
        job = self._job
        if not (job.is_alone or job.is_launcher or self._debugger.exiting) and job.board.has_been_paused():
            turn = self._turns.latest()
            if turn and turn.outcome == Outcome.EXIT and time.time() - turn.time > _EXIT_SECONDS:
                ending.cut_off(0)
