"""What commands see and change while the program is stopped."""

from __future__ import annotations

import copy
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Protocol, TypeVar

from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import Finding
from tfdbg_cli.analysis.health.spikes import SpikeDetector
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.debugger.breakpoints import Breakpoint
from tfdbg_cli.debugger.filters import TensorFilter, apply_filter, has_inf_or_nan
from tfdbg_cli.debugger.kept_runs import PassedRun
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.recording.rank_state import RankState
from tfdbg_cli.recording.watcher import Watcher
from tfdbg_cli.trace import edits
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Capability, PendingUpdate, Run, RunKind
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from tfdbg_cli.analysis.diff.comparison import Comparison

_Result = TypeVar("_Result")
_MAX_PASSED_RUNS = 200
_NEEDS_PROGRAM = Capability.LIVE | Capability.STEP | Capability.INJECT | Capability.REVERSE
_NEEDS_EVERY_RANK = "For this, all the ranks must run the step again together."
_WHY_UNAVAILABLE = {
    Capability.VALUES: "keeps no values",
    Capability.SOURCE: "does not say which source line made a node",
    Capability.LIVE: "cannot be resumed",
    Capability.STEP: "cannot stop at a node",
    Capability.INJECT: "cannot take a changed value",
    Capability.REVERSE: "cannot go back, since its ops have already changed the program's state",
    Capability.REPLAY: "cannot replay a run",
    Capability.PROFILE: "has no profiler",
    Capability.EXPORT: "cannot write a node out as a program",
}


class OtherRanks(Protocol):
    """The rest of a live job, as a held step needs it."""

    def refusal(self, is_retry: bool) -> str | None:
        """Why they cannot join in a retry or a skip, if they cannot."""

    def note_skip(self) -> None: ...

    def note_retry(self) -> None: ...


class Debugger:
    """The kept runs, the place where the program is stopped, and the user's breakpoints, filters and edits.

    Only commands and the `Controller` change it, and the controller holds its lock while either does. A thread that
    does not hold that lock reads a `snapshot`.
    """

    def __init__(
        self,
        stop_condition: StopCondition | None = None,
        watcher: Watcher | None = None,
        ignore: Sequence[str] = (),
        stops_at_spikes: bool = False,
    ) -> None:
        self.stop_condition = stop_condition or StopCondition(at_start=True)
        self.watcher = watcher or Watcher(None)
        self.observers: list[Observer] = [self.watcher]  # the controller passes every run on to these
        self.health = HealthLog()
        self.spikes = SpikeDetector(self.health) if stops_at_spikes else None
        self.detectors = Detectors(ignore, [self.spikes] if self.spikes else [])
        self.filters: dict[str, TensorFilter] = {"has_inf_or_nan": has_inf_or_nan}
        self.breakpoints: list[Breakpoint] = []
        self.runs: Sequence[Run] = []  # oldest first
        self.passed_runs: deque[PassedRun] = deque(maxlen=_MAX_PASSED_RUNS)
        self.budget: int | None = None  # bytes of values for each run; None leaves it to the runtime
        self.paused = False
        self.stop = Stop.NO_PROGRAM
        self.reason: str | None = None  # why it stopped, if the last command does not make that obvious
        self.live_run: Run | None = None  # the run that the program is stopped in
        self.execution: Execution | None = None  # the node that has just run, in the stepper
        self.injections: list[edits.Edit] = []
        self.must_rewind = False  # the runtime is past the place shown, or past an edit, and must run again
        self.skipped_run: Run | None = None  # the live run, if `skip` has dropped its update
        self.user_commands: set[str] = set()  # the names and aliases that the program has registered
        self.exiting = False
        self.sees_whole_program = False  # every runtime is watched, so later runs may be of other graphs
        self.comparison: Comparison | None = None  # the result of the last `diff`
        # Gives `diff` its other side: opens the named recording, or runs the named model on the given run's feed.
        self.open_counterpart: Callable[[Run, str], Run] | None = None
        self.variants: Callable[[], list[str]] = list  # the other ways to run a model that `diff` offers
        self.rank_states: Callable[[], list[RankState]] | None = None  # where each rank of a live job is now
        # At the job's own prompt: leaves it, so that this rank gets it. Returns false if that is this process.
        self.switch_rank: Callable[[int], bool] | None = None
        self.other_ranks: OtherRanks | None = None
        self.is_joining_retry = False  # another rank waits for this one's gradients, so nothing may stop it
        self._shown: Run | None = None
        self._cached_finding: tuple[list[Tensor], int, Finding] | None = None

    @classmethod
    def of_runs(cls, runs: Sequence[Run], shown: Run, ignore: Sequence[str] = ()) -> Debugger:
        """A debugger with no program behind it."""
        debugger = cls(ignore=ignore)
        debugger.runs, debugger.paused = runs, True
        debugger.show(shown)
        return debugger

    def snapshot(self) -> Debugger:
        """A copy for another thread to read while the program runs. It shows the newest kept run, and has no live one.

        Taking it needs no lock, so it never holds the program up. The runs themselves are shared, and the program may
        drop their values meanwhile.
        """
        snapshot = copy.copy(self)
        if isinstance(self.runs, list):  # the controller's list changes; a recording's runs are read on demand
            snapshot.runs = self.runs.copy()
            snapshot._shown = snapshot.runs[-1] if snapshot.runs else None
        snapshot.passed_runs = self.passed_runs.copy()
        snapshot.paused, snapshot.live_run, snapshot.execution = False, None, None
        return snapshot

    @property
    def current_run(self) -> Run | None:
        return self._shown

    @property
    def run(self) -> Run:
        if self._shown is None:
            raise Unsupported("No run is kept yet. A run is kept if it was watched, or went wrong.")
        return self._shown

    def show(self, run: Run | None) -> None:
        self._shown = run

    def require(self, capability: Capability, command: str) -> None:
        """Raise Unsupported, with the reason, if the runtime or the present stop lacks a capability."""
        if capability & _NEEDS_PROGRAM and self.live_run is None:
            raise Unsupported(f"{command} needs a running program; this is a recording, or the program has ended.")
        runtime = (self.live_run if capability & _NEEDS_PROGRAM and self.live_run else self.run).runtime
        for missing in capability & ~runtime.capabilities:
            raise Unsupported(f"{command} is not available: {runtime.name} {_WHY_UNAVAILABLE[missing]}.")

    def filter_named(self, name: str) -> TensorFilter:
        if name not in self.filters:
            known = ", ".join(self.filters)
            raise BadArguments(f'No filter "{name}".{did_you_mean(name, self.filters)} The filters are: {known}.')
        return self.filters[name]

    def passes(self, filter_name: str, tensor: Tensor) -> bool:
        """Whether a tensor passes a filter. An exception from the user's filter is not caught."""
        return apply_filter(self.filter_named(filter_name), tensor)

    def finding(self) -> Finding:
        """The finding for the run that is shown."""
        return self.judge(self.run)

    def fault(self, run: Run | None = None) -> Finding | None:
        """The fault in a run, by default the one shown. This is cheap for a run that no detector suspects."""
        run = run or self.run
        finding = self.judge(run) if self.detectors.may_be_faulty(run) else None
        return finding if finding and finding.is_fault else None

    def judge(self, run: Run) -> Finding:
        """Search a run for a fault. The last finished run's finding is cached, since one stop asks several times."""
        if not run.finished:
            return self.detectors.judge(run)
        cached = self._cached_finding
        # The cache is stale after a rewind, which makes a new list of results, and after a new notice, which it quotes.
        if cached is None or cached[0] is not run.results or cached[1] != len(run.notices):
            cached = self._cached_finding = run.results, len(run.notices), self.detectors.judge(run)
        return cached[2]

    def resume(self, stop_condition: StopCondition) -> None:
        self.stop_condition, self.paused = stop_condition, False

    def return_to_live_run(self) -> Run:
        assert self.live_run, "commands that call this require Capability.LIVE"
        self.show(self.live_run)
        return self.live_run

    def go_back_to(self, position: int) -> None:
        """Move the stop to just after the execution at `position`, or to run-start for -1. Nothing runs yet."""
        self._call_ranks_to_retry()
        self._move_stop(position)

    def _move_stop(self, position: int) -> None:
        run = self.return_to_live_run()
        run.truncate(position + 1)
        self.execution = run.executions[-1] if run.executions else None
        self.stop = Stop.NODE if self.execution else Stop.RUN_START
        self.reason, self.must_rewind = None, True

    def held_run(self, command: str) -> Run:
        """The live run, if it is held before its update. Otherwise raise Unsupported, with the reason."""
        run = self.return_to_live_run()
        if run.pending is None:
            raise Unsupported(f"{command} needs a step that is held before its update. {_why_not_held(run)}")
        return run

    def pending_update(self, command: str) -> PendingUpdate:
        """The held step's update, unless it has been dropped."""
        run = self.held_run(command)
        if run is self.skipped_run:
            raise Unsupported(f"Step {run.step} is skipped already. (continue goes on to the next)")
        assert run.pending
        return run.pending

    def retry(self) -> None:
        """Have the held step run again, with a stop at its start."""
        if refusal := self.pending_update("retry").retry_refusal:
            raise Unsupported(f"retry is not available here. {refusal}")
        self.go_back_to(-1)
        self.resume(StopCondition(retries=True))

    def join_retry(self) -> None:
        """Have the held step run again to its end, because another rank has."""
        self._move_stop(-1)
        self.is_joining_retry = True
        self.resume(StopCondition())

    def _call_ranks_to_retry(self) -> None:
        pending = self.live_run and self.live_run.pending
        if not (pending and pending.is_shared and self.stop is Stop.RUN_END):
            return
        if self.other_ranks is None:
            raise Unsupported(f"{_NEEDS_EVERY_RANK} They can do that only if the tfdbg command starts the script.")
        if refusal := self.other_ranks.refusal(is_retry=True):
            raise Unsupported(f"{_NEEDS_EVERY_RANK} {refusal}")
        self.other_ranks.note_retry()

    def require_skippable(self) -> None:
        is_shared = self.pending_update("skip").is_shared
        if is_shared and self.other_ranks and (refusal := self.other_ranks.refusal(is_retry=False)):
            raise Unsupported(f"skip is not available here. {refusal}")

    def drop_update(self) -> None:
        run = self.skipped_run = self.live_run
        assert run and run.pending
        run.pending.drop()
        if self.other_ranks:
            self.other_ranks.note_skip()
        run.runtime = replace(run.runtime, capabilities=run.runtime.capabilities & ~Capability.REVERSE)
        if run.health:
            run.health.skipped = True

    def inject(self, tensor: Tensor, value: Value) -> None:
        if self.run is not self.live_run:
            raise Unsupported(f"Run #{self.run.number} is over; only the run that is stopped can be changed.")
        self.injections.append(self._edit(tensor, lambda: edits.inject(self.run, tensor, value)))
        self._after_edit()

    def undo_injection(self, edit: edits.Edit) -> None:
        run = self.return_to_live_run()
        self._edit(edit.tensor, lambda: edits.undo(run, edit))
        self.injections.remove(edit)
        self._after_edit()

    def _edit(self, tensor: Tensor, change: Callable[[], _Result]) -> _Result:
        """A held step can be run again, so an edit that cannot be written now is made in the next pass."""
        if Capability.REVERSE in self.run.runtime.capabilities:
            self._call_ranks_to_retry()
        try:
            return change()
        except Unsupported:
            run = self.run
            if run.pending is None or Capability.REVERSE not in run.runtime.capabilities:
                raise
        for version in run.named(tensor.name):
            if version.key == tensor.key:
                version.write = None
        tensor.write, self.must_rewind = None, True
        return change()

    def _after_edit(self) -> None:
        run, self._cached_finding = self.run, None
        failed = self.execution is not None and self.execution.error is not None
        if Capability.REVERSE in run.runtime.capabilities and (run.finished or failed or edits.stale_tensors(run)):
            self.must_rewind = True


def _why_not_held(run: Run) -> str:
    if not run.finished:
        return "This run has not ended yet."
    if run.kind is not RunKind.TRAINING:
        return "This run makes no update."
    if not run.light:
        when = "In PyTorch, --light --stop fault and --stop spike stop before it."
    else:
        when = "A PyTorch step is held only if its fault shows before the update, and it can be replayed."
    return f"This step's update has already been applied. {when}"
