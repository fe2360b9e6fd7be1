"""Compares each compiled graph that a program calls with the same ops run eagerly, for `diff`."""

from collections.abc import Sequence
from functools import partial

from tfdbg_cli.analysis.diff.comparison import Comparison, Side
from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.flow import subgraph_of
from tfdbg_cli.analysis.diff.pair import Pair, PairedBy
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.diff.regions import Region
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import CauseCode, Verdict
from tfdbg_cli.app.diff.rounding import RoundingJudge, error_between
from tfdbg_cli.app.diff.sides import words_of
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.handlers.explain.diff_screen import percent
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.compiled.bisection import NOT_PLACED, Parting, bisect
from tfdbg_cli.runtimes.compiled.faults import nonfinite_when_compiled
from tfdbg_cli.runtimes.compiled.graph import CapturedGraph, Outcome, listening
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.run import Capability, Run, Runtime

_CALL_SLACK = 4  # how many times its graphs' rounding error a whole call may have
_ADVICE = "keep this line out of the compiled code, or report it to the compiler's makers"


class _Parted(SystemExit):
    """Ends a script at the first difference. As a SystemExit, it lets the script's own clean-up run."""


class CompiledComparer:
    """A `Listener`, and an `Observer` that watches no more than it needs. Read `conclusion` at the end."""

    def __init__(self, tolerance: Tolerance, ends_program: bool = False) -> None:
        self.unseen: list[Unseen] = []
        self._tolerance, self._ends_program = tolerance, ends_program
        self._found: Comparison | None = None  # the first that diverges, or else the one with the largest error
        self._run: Run | None = None
        self._runs = self._graphs = self._backward_passes = 0
        self._call_error = 0.0  # the largest among the graphs of the current call

    def run_starting(self, run: Run) -> Plan:
        if self._ends_program and self.has_diverged:
            raise _Parted(1)
        self._runs += 1
        self._run, run.number = run, self._runs
        return Plan(Level.VALUES if Capability.REPLAY in run.runtime.capabilities else Level.UNWATCHED)

    def node_finished(self, run: Run, execution: Execution) -> None:
        pass

    def run_finished(self, run: Run) -> None:
        for unseen in run.unseen:
            self.missed(unseen)

    @property
    def has_diverged(self) -> bool:
        return self._found is not None and self._found.verdict is not Verdict.SAME

    def missed(self, unseen: Unseen) -> None:
        if unseen not in self.unseen:
            self.unseen.append(unseen)

    def called(self, graph: CapturedGraph) -> None:
        if self.has_diverged:
            return
        judge = RoundingJudge(graph, self._tolerance, _CALL_SLACK * self._call_error if graph.is_whole_call else 0)
        outcomes = list(graph.outcomes(backward=False))
        if not (wrong := judge.differing(outcomes)):
            gradients = graph.outcomes(backward=True)
            outcomes += gradients
            wrong = judge.differing(gradients)
            self._backward_passes += bool(gradients)
        if not outcomes:
            return
        comparison = _comparison(graph, outcomes, judge, self._run)
        self._graphs += not graph.is_whole_call
        self._call_error = 0 if graph.is_whole_call else max(self._call_error, comparison.error)
        if wrong:
            _blame(comparison, graph, bisect(graph, wrong[0], judge.differing))
        elif graph.is_whole_call or (self._found and self._found.error > comparison.error):
            return
        elif comparison.error > comparison.rounding.node and self._tolerance == Tolerance():
            worst = next(outcome for outcome in outcomes if outcome.name == comparison.results[0].subject.name)
            comparison.notes += _against_float64(worst)
        self._found = comparison

    def conclusion(self) -> Comparison | None:
        """None if no compiled code was compared, or if some could not be run and the rest was the same."""
        found = self._found
        if found is None or (found.verdict is Verdict.SAME and any(unseen.cut_short for unseen in self.unseen)):
            return None
        if found.verdict is Verdict.SAME:
            backward = f"{self._backward_passes:,} with its backward pass" if self._backward_passes == 1 else ""
            backward = backward or f"{self._backward_passes:,} with their backward passes"
            calls = counted(self._graphs, "call") + " of compiled graphs"
            found.notes.append(f"Compared: {calls}{', ' + backward if self._backward_passes else ''}.")
        for unseen in self.unseen:
            found.subject.run.missed(unseen)
            found.notes.append(f"Not compared: {unseen.reason}")
            found.missed(unseen)
        return found

    def why_unchecked(self, target: str) -> list[str]:
        """For when `conclusion` is None."""
        nothing = f"{target} ran no code under torch.compile, jax.jit or XLA, so there is nothing to compare."
        return [unseen.reason for unseen in self.unseen] or [nothing]


def compare_script(target: str, tolerance: Tolerance) -> CompiledComparer:
    """Run a script, given with its arguments, in this process, until it ends or its compiled code differs."""
    comparer, (path, *arguments) = CompiledComparer(tolerance, ends_program=True), words_of(target)
    with listening(comparer), collecting_unseen(comparer.unseen):
        status = run_script(path, arguments, Attachment(comparer)).status
    if status and not comparer.has_diverged:
        raise BadInput(f"{target} ended with status {status}, before its compiled code had differed.")
    return comparer


def _comparison(graph: CapturedGraph, outcomes: Sequence[Outcome], judge: RoundingJudge, now: Run | None) -> Comparison:
    """Two runs that hold only the graph's outcomes, and the verdict SAME. `now` is the program's current run."""
    runtime = Runtime(graph.runtime.name, Capability.VALUES | Capability.SOURCE)  # nothing here can be run again
    make_run = partial(Run, runtime, label=graph.label, watched=True, finished=True)
    eager, compiled = (make_run(number=now.number, step=now.step) if now else make_run(number=1) for _ in range(2))
    sides = Side("B", f"{graph.label} under {graph.compiler}", compiled), Side("A", f"{graph.label}, op by op", eager)
    comparison = Comparison(*sides, Pairing(compiled, eager), judge.tolerance, judge.rounding, [])
    pairs = [_add_pair(comparison, outcome, outcome.maker or Node(outcome.name, "result"), ()) for outcome in outcomes]
    for pair in pairs:
        pair.is_result = True
        compiled.results.append(pair.subject)
        eager.results.append(pair.reference)
    comparison.results = sorted(pairs, key=lambda pair: -pair.error)
    return comparison


def _add_pair(comparison: Comparison, outcome: Outcome, node: Node, operands: Sequence[Tensor]) -> Pair:
    compiled, eager = Tensor.of(outcome.name, outcome.compiled), Tensor.of(outcome.name, outcome.eager)
    comparison.subject.run.add(Execution(node, operands, [compiled]))
    comparison.reference.run.add(Execution(node, operands, [eager]))
    pair = comparison.pairing.pairs[compiled] = Pair(compiled, eager, PairedBy.NAME)
    return pair


def _blame(comparison: Comparison, graph: CapturedGraph, parting: Parting) -> None:
    outcome = parting.outcome
    pair = _add_pair(comparison, outcome, parting.node, parting.operands)
    ours, theirs = (subgraph_of(tensor, lambda source: True) for tensor in (pair.subject, pair.reference))
    region = Region(pair, [], ours, theirs)
    region.added, region.added_metrics, region.share = pair.error, pair.metrics, 1
    code, where = CauseCode.MISCOMPILED, "gradient" if outcome.is_gradient else "result"
    if graph.is_whole_call:
        reason = "Each compiled graph is right, but the call as a whole gives another result than the Python code does."
    elif nonfinite_when_compiled([outcome]):
        code, reason = CauseCode.COMPILED_ONLY, f"Only the compiled code has a NaN or an Inf in this op's {where}."
    else:
        reason = f"The compiled code gives another {where} from this op on, and rounding does not explain it."
    reason = " ".join([reason, *_against_float64(outcome)])
    region.culprit = Culprit(pair.subject.producer, pair.subject, code, "{0}", (reason,), advice=_ADVICE)
    comparison.verdict, comparison.ranked, comparison.regions = Verdict.DIVERGE, [region], {pair: region}
    if not (parting.is_placed or graph.is_whole_call):
        comparison.notes.append(NOT_PLACED)


def _against_float64(outcome: Outcome) -> list[str]:
    exact = outcome.exact()
    if exact is None:
        return []
    eager, compiled = (error_between(value, exact) for value in (outcome.eager, outcome.compiled))
    if eager.nonfinite or compiled.nonfinite:
        return []
    return [f"Against float64, A is off by {percent(eager.relative)} and B by {percent(compiled.relative)}."]
