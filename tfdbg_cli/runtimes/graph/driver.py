"""Takes one call of a graph through run-start, watching and run-end, whatever the runtime."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any, Generic

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.compiled.replayed import check_compiled_call
from tfdbg_cli.runtimes.graph.agreement import adopt_results
from tfdbg_cli.runtimes.graph.call import GraphCall, Result
from tfdbg_cli.runtimes.graph.replay import Replays
from tfdbg_cli.runtimes.graph.tracer import NodeFailed, tensor_of
from tfdbg_cli.trace.control import Level, Observer, Plan, Rewind
from tfdbg_cli.trace.faults import is_unreproduced
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Graph, Run

# Bytes of values to keep. Watching needs few, since a dropped value can be recomputed. Explaining a fault reads many.
WATCH_BUDGET = 32 << 20
FAULT_BUDGET = 512 << 20


def drive(call: GraphCall[Result], observer: Observer, light: bool = False) -> Result:
    """Make a call under an observer, and return or raise as the call itself does unless the user injects."""
    return GraphDriver(call, observer, light).drive()


class _CallRun(Run):
    """Makes the tensors of its feeds on first use. A small training step has dozens, and most runs are never read."""

    def __init__(self, call: GraphCall[Any]) -> None:
        super().__init__(
            call.runtime, call.fetches, {}, lambda: _load_graph(call), call.is_callable_runner, call.label, subject=call
        )
        self.notices += call.notices
        (self.kind, self.step), self.repeats = call.position, int(call.has_been_made)
        if call.has_lasting_feeds:
            del self.feeds
        else:
            self.feeds = _load_feeds(call)

    @cached_property
    def feeds(self) -> dict[str, Tensor]:  # type: ignore[override]
        return _load_feeds(self.subject)


class GraphDriver(Generic[Result]):
    """Drives one call. The program's own call is made at most once, however often the graph is replayed."""

    def __init__(self, call: GraphCall[Result], observer: Observer, light: bool = False) -> None:
        self._call = call
        self._light = light
        self._observer = observer
        self._replays = Replays(call)
        self._result: Result
        self._called = False
        self._raised: Exception | None = None
        self._may_hide_nan = False
        self._run = _CallRun(call)

    def drive(self) -> Result:
        run = self._run
        plan = self._observer.run_starting(run)
        run.strict = plan.strict
        self._call.begin(run, plan)
        while True:
            try:
                run.light = self._light and not plan.needs_every_op
                edited = self._carry_out_safely(plan)
                run.finished, run.replayed = True, run.light and run.watched
                for unseen in self._call.unseen:
                    run.missed(unseen)
                self._report_end()
                break
            except Rewind:
                run.truncate(0)
                plan |= Plan(Level.VALUES, stepping=True)
        if run.exception:
            raise run.exception
        if edited is None:
            return self._result
        return self._call.package({name: tensor.value().copy() for name, tensor in edited.items()})

    def give_up(self, error: Exception, results_are_checked: bool = True) -> None:
        """Tell the user that capture itself failed. Every such failure comes here, and the program goes on."""
        run, cause = self._run, describe_exception(error)
        if results_are_checked:
            run.missed(Unseen(f"the inside of run #{run.number}", f"This run could not be watched to its end: {cause}"))
        else:
            reason = f"This run's results could not be checked: {cause}"
            run.missed(Unseen(f"the results of run #{run.number}", reason, cut_short=True))

    def _report_end(self) -> None:
        try:
            self._observer.run_finished(self._run)
        except Exception as error:
            part = f"run #{self._run.number}"
            report_unseen(Unseen(part, f"{part} was not shown: {describe_exception(error)}", cut_short=True))

    def _carry_out_safely(self, plan: Plan) -> Mapping[str, Tensor] | None:
        """Carry out the plan. If tfdbg itself fails, the program still gets its own result."""
        try:
            return self._carry_out(plan)
        except Exception as error:
            self.give_up(error, results_are_checked=False)
            self._call_once(strict=False)
            if self._raised:
                self._run.fail(self._raised)
            return None

    def _carry_out(self, plan: Plan) -> Mapping[str, Tensor] | None:
        """Run and trace the call as the plan asks.

        Returns the traced outputs if the user's edits make them the result, and None if the program's result stands.
        """
        run = self._run
        if plan.level <= Level.CHECK and not run.edits:
            self._call_once(plan.strict)
            if plan.level is Level.UNWATCHED or self._is_clean():
                if self._raised:
                    run.fail(self._raised)
                return None
        outputs, failure = self._trace(plan)
        if run.edits and (outputs is not None or failure):
            if failure:
                run.fail(failure)
            run.results = list((outputs or {}).values())
            return outputs
        self._call_once(strict=False)
        if self._raised:
            run.fail(self._raised)
            if outputs is not None:
                run.disagreement = "The real run raised, but the node-by-node replay did not."
            return None
        adopt_results(run, self._call.outputs(self._result), outputs or {})
        if failure:
            run.disagreement = (
                f"The real run succeeded, but the node-by-node replay stopped at {run.executions[-1].node.name}, "
                f"so later tensors are missing: {describe_exception(failure)}"
            )
        if outputs is not None and (compiler := self._call.compiler()):
            check_compiled_call(run, compiler)
        elif outputs is not None and run.disagreement:
            self._place_fused_fault()
        if plan.profile:
            self._profile()
        return None

    def _call_once(self, strict: bool) -> None:
        if self._called:
            return
        self._called = True
        try:
            self._result, self._may_hide_nan = self._call.run_strictly() if strict else (self._call.run(), False)
        except Exception as error:
            self._raised = error
            return
        try:
            self._run.health = self._call.health(self._result)
        except Exception as error:
            self._run.notice(f"This run's health figures could not be measured: {describe_exception(error)}")

    def _is_clean(self) -> bool:
        if self._raised or self._may_hide_nan:
            return False
        return self._call.is_finite(self._result)

    def _trace(self, plan: Plan) -> tuple[Mapping[str, Tensor] | None, BaseException | None]:
        """Replay the graph. Returns its outputs, or the exception that a node raised. If capture failed, neither."""
        run, replays = self._run, self._replays
        watching = plan.level > Level.CHECK
        default_budget = WATCH_BUDGET if watching else FAULT_BUDGET
        run.store.budget = default_budget if plan.budget is None else plan.budget
        if not run.watched:
            for feed in run.feeds.values():
                feed.cached_value = feed.value().copy()  # the program may reuse its buffers
        try:
            if not (run.graph.nodes or run.edits):
                return None, None
            run.replay = lambda overrides: replays.with_overrides(run, overrides)
            return replays.trace(run, plan, self._observer if watching else None), None
        except NodeFailed as failure:
            return None, failure.__cause__
        except Exception as error:
            self.give_up(error)
            if run.edits:
                run.notice("The injected values were dropped: the program gets its own result.")
            return None, None

    def _place_fused_fault(self) -> None:
        run = self._run
        try:
            if results := list(filter(is_unreproduced, run.results)):
                self._call.place_fused_fault(run, results)
        except Exception as error:
            run.notice(f"The optimised graph could not be searched for the fault: {describe_exception(error)}")

    def _profile(self) -> None:
        try:
            self._run.profile = self._call.profile()
        except Exception as error:
            self._run.notice(f"This run could not be profiled: {describe_exception(error)}")


def _load_feeds(call: GraphCall[Any]) -> dict[str, Tensor]:
    return {name: tensor_of(call, name, value, Role.FEED) for name, value in call.feeds().items()}


def _load_graph(call: GraphCall[Result]) -> Graph:
    nodes, weights = call.nodes(), call.weights()
    return Graph(nodes, {name: tensor_of(call, name, value, Role.WEIGHT) for name, value in weights.items()})
