"""What the rules that replay a step share: which runs are probed, when, and what one probing of a run shows."""

from collections import Counter
from dataclasses import dataclass, field

from tfdbg_cli.analysis.audit.flow.graph import size_of
from tfdbg_cli.analysis.audit.probes.anatomy import Anatomy, Comparison
from tfdbg_cli.analysis.audit.probes.batches import batch_of, batch_of_tokens
from tfdbg_cli.analysis.audit.probes.leaks import Leak, LeakSearch
from tfdbg_cli.analysis.audit.probes.samples import Mixing, RowProbe, judge
from tfdbg_cli.analysis.audit.probes.tape import ForwardPass, Tape
from tfdbg_cli.analysis.audit.probes.tokens import Alignment, Reading, TokenProbe, alignments
from tfdbg_cli.analysis.audit.probes.unrolled import Unshifted, unshifted_loss
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.run import Capability, Run, RunKind

_MOST_RUNS = 12  # of training, and of other kinds; a job whose model has not been found by then is left alone
_LARGE_MODEL = 2_000_000  # elements of weights and activations
_MOST_LOSSES = 4  # of one step, that are probed


@dataclass
class Outcome:
    """What the replays of one run have shown."""

    has_model: bool = False
    is_large: bool = False
    mixing: Mixing | None = None
    pooling: Execution | None = None  # a statistic of the batch that does not look like batch norm's
    readings: list[Reading] = field(default_factory=list)  # one for each loss whose targets are an input's tokens
    unshifted: Unshifted | None = None  # for a model that has a loss for each position
    leak: Leak | None = None
    has_unread_loss: bool = False  # another loss has tokens as targets, and what it predicts is not known
    problem: str | None = None  # why a replay could not be made


class ProbingRule(Rule):
    """Probes a job's first training run, and an evaluation that comes before it. The rules share the work.

    A small model is probed at its third step too, since a layer that starts at zero hides what flows through it.
    """

    def __init__(self) -> None:
        super().__init__()
        self._training_runs = 0
        self._taped: Counter[bool] = Counter()  # how many runs, by whether they looked like training
        self._is_done = self._has_probed_inference = self._is_taping = False
        self._may_train = False  # the open run, as far as its start shows
        self._steps_start_as_evaluations = False  # as they do when a teacher is called first

    def judge(self, outcome: Outcome) -> None:
        raise NotImplementedError

    def run_starting(self, run: Run) -> None:
        self._may_train = run.kind is RunKind.TRAINING or self._steps_start_as_evaluations
        is_repeat = self._has_probed_inference and run.kind is RunKind.EVALUATION and not self._may_train
        is_wanted = not (self._is_done or is_repeat or self._training_runs == 1)
        self._is_taping = is_wanted and self._taped[self._may_train] < _MOST_RUNS
        self._taped[self._may_train] += self._is_taping

    def node_finished(self, run: Run, execution: Execution) -> None:
        if not self._is_taping:
            return
        if Outcome not in run.indexes:
            if Tape not in run.indexes:
                run.indexes[Tape] = Tape(Capability.REPLAY in run.runtime.capabilities)
            tape: Tape = run.indexes[Tape]
            if not (tape.executions and tape.executions[-1] is execution):  # another rule may have added it
                tape.add(execution)
            if execution.node.phase is Phase.BACKWARD and tape.reads_live_weights:
                _probe_once(run)

    def run_finished(self, run: Run) -> None:
        is_training = run.kind is RunKind.TRAINING
        if not self._is_taping:
            self._training_runs += is_training
            self._steps_start_as_evaluations |= is_training and not self._may_train
        elif Outcome in run.indexes or (Tape in run.indexes and (is_training or not self._has_probed_inference)):
            outcome = _probe_once(run)
            self.judge(outcome)
            if outcome.has_model and is_training:
                self._is_done = outcome.is_large or self._training_runs > 0
                self._training_runs += 1
            self._has_probed_inference |= outcome.has_model and not is_training
            if outcome.problem:
                self.could_not_check(f"{self.name} could not replay the forward pass: {outcome.problem}.")


def _probe_once(run: Run) -> Outcome:
    if Outcome not in run.indexes:
        run.indexes[Outcome] = Outcome()
        anatomy = Anatomy(run, ForwardPass(run.indexes.pop(Tape)))
        try:
            _probe(run, anatomy, run.indexes[Outcome])
        except ValueMissing as error:
            run.indexes[Outcome].problem = str(error).rstrip(".")
    outcome: Outcome = run.indexes[Outcome]
    return outcome


def _probe(run: Run, anatomy: Anatomy, outcome: Outcome) -> None:
    with_classes = [comparison for comparison in anatomy.comparisons if comparison.class_axis is not None]
    comparisons = with_classes or anatomy.comparisons
    outputs = [tensor for tensor in run.results if tensor in anatomy.activations and size_of(tensor) > 1]
    outcome.has_model = bool(comparisons or outputs)
    outcome.is_large = sum(map(size_of, anatomy.activations | anatomy.weights)) > _LARGE_MODEL
    if not outcome.has_model:
        return
    aligned = [found for comparison in with_classes if (found := alignments(anatomy, comparison))]
    # Targets that lie ahead of the tokens show which axis is time.
    timed = next((alignment for found in aligned for alignment in found if alignment.offset > 0), None)
    comparison = timed.comparison if timed else next(iter(comparisons), None)
    rows = _probe_rows(anatomy, outcome, comparison.prediction if comparison else outputs[0], comparison, timed)
    if outcome.mixing:
        return
    for found in aligned[:_MOST_LOSSES]:
        _probe_tokens(anatomy, outcome, found, rows)
    outcome.unshifted = None if aligned else unshifted_loss(anatomy)
    outcome.has_unread_loss = len(outcome.readings) < len(aligned)


def _probe_rows(
    anatomy: Anatomy, outcome: Outcome, prediction: Tensor, comparison: Comparison | None, timed: Alignment | None
) -> RowProbe | None:
    batch = batch_of_tokens(timed) if timed else batch_of(anatomy, prediction, comparison)
    if batch is None:
        return None
    probe = RowProbe(anatomy, batch.source, batch.axis, prediction)
    outcome.mixing = judge(anatomy, batch, probe, prediction)
    outcome.pooling = probe.unusual_statistic() if comparison else None
    return probe


def _probe_tokens(anatomy: Anatomy, outcome: Outcome, found: list[Alignment], rows: RowProbe | None) -> None:
    """Of the inputs that match one loss's targets, any that it is right for clears it, as a decoder's does."""
    readings: list[tuple[Reading, TokenProbe]] = []
    for alignment in sorted(found, key=lambda alignment: alignment.offset != 1):
        probe = TokenProbe(anatomy, alignment, rows.statistics if rows else set())
        is_same_axis = rows and rows.source is alignment.source and rows.axis == alignment.is_sequence_first
        is_apart = bool(rows and is_same_axis and rows.keeps_rows_apart and alignment.offset > 0)
        if reading := probe.read(is_apart):
            if reading.shift == 1 and not reading.answer_change:
                outcome.readings.append(reading)
                return
            readings.append((reading, probe))
    if readings:
        reading, probe = max(readings, key=lambda pair: (not pair[0].reads_future, pair[0].reads_past))
        outcome.readings.append(reading)
        if reading.shift == 1 and not outcome.leak:
            outcome.leak = LeakSearch(probe, reading).find()
