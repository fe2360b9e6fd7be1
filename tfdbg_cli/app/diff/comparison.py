"""`tfdbg_cli.diff`, and the comparison of two sides' runs that it shares with the command line."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from tfdbg_cli.analysis.diff.comparison import Comparison, Side
from tfdbg_cli.analysis.diff.search import compare
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Verdict
from tfdbg_cli.app.diff.light import LightComparison, compare_lightly
from tfdbg_cli.app.diff.sides import LoadedModel, SavedOutputs, SideRuns, live_model, run_model
from tfdbg_cli.app.input_sets import compare_each
from tfdbg_cli.core.display import in_notebook
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.handlers.explain.diff_screen import comparison_lines
from tfdbg_cli.recording.runs import RecordedRuns, as_runs, pairs_by_step
from tfdbg_cli.runtimes.compiled.graph import listening
from tfdbg_cli.shell.output import PLAIN_SCREEN, Screen
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.run_names import run_name


@dataclass(frozen=True)
class Difference:
    """What `diff` found. `json` is the finding that `tfdbg diff --json` prints, and `str()` gives `text`."""

    verdict: str  # "same", "diverge", "error" if a side raised, or "unchecked" if a side was not seen to its end
    origin: dict[str, Any] | None
    json: dict[str, Any]
    text: str
    _html: str | None = field(default=None, compare=False)

    def __str__(self) -> str:
        return self.text

    def _repr_html_(self) -> str | None:
        return self._html

    def __repr__(self) -> str:
        return f"<Difference: {self.verdict}{' at ' + str(self.origin['node']) if self.origin else ''}>"


def diff(a: Any, b: Any, feed: Any = None, *, rtol: float | None = None, atol: float | None = None) -> Difference:
    """Run two programs on one feed or a set of them, and find the node where they diverge.

    Each of `a` and `b` is an ONNX model (a path, a ModelProto, a session or a reference evaluator), a PyTorch module,
    a Keras model, any other callable, a TVM virtual machine, a run, or the path of a recording, a script, a checkpoint
    or saved outputs. `feed` is a dict by input name, a tuple of arguments or one array; or an iterable of those; or a
    path, as for --feed. With no tolerance, ordinary rounding for the dtypes is the same.
    Compiled code is really run, and compared with the same code run eagerly, forward and backward.
    """
    with compared(a, b, feed, Tolerance(rtol, atol)) as comparison:
        finding: dict[str, Any] = comparison.to_json()
        return Difference(finding["verdict"], finding["origin"], finding, explanation(comparison), _drawn(comparison))


def _drawn(comparison: Comparison | LightComparison) -> str | None:
    """For a notebook. It is drawn at once, because the runs' values do not outlive `diff`."""
    if not in_notebook():
        return None
    from tfdbg_cli.handlers.report.html import fragment

    return fragment(subject_of(comparison))


def subject_of(comparison: Comparison | LightComparison) -> object:
    """What a report or a notebook draws."""
    return comparison if isinstance(comparison, Comparison) else comparison.lines(PLAIN_SCREEN)


def explanation(comparison: Comparison | LightComparison) -> str:
    return "\n".join(line.text.rstrip() for line in lines_of(comparison, PLAIN_SCREEN))


def lines_of(comparison: Comparison | LightComparison, screen: Screen) -> list[RichLine]:
    return comparison_lines(comparison, screen) if isinstance(comparison, Comparison) else comparison.lines(screen)


@contextmanager
def compared(
    a: Any, b: Any, feed: Any, tolerance: Tolerance, gaps: list[str] | None = None
) -> Iterator[Comparison | LightComparison]:
    """Run both sides and compare them. A script's values can be read only while the block lasts.

    `gaps` gains a few words for each part of the two programs that was not compared.
    """
    from tfdbg_cli.app.diff.objects import loaded
    from tfdbg_cli.app.diff.python_feeds import feeds_in

    a, b, all_gaps = loaded(a), loaded(b), [] if gaps is None else gaps
    feeds = feeds_in(feed, [a, b])
    saved = [side for side in (a, b) if isinstance(side, SavedOutputs)]
    if feeds is None:
        for outputs in saved:
            outputs.check_count(1)
        with _compared_once(a, b, feed, tolerance, all_gaps) as comparison:
            yield comparison
        return

    def compare_on(one_feed: object) -> Comparison:
        with _compared_once(a, b, one_feed, tolerance, all_gaps) as found:
            all_gaps[:] = dict.fromkeys(all_gaps)
            assert isinstance(found, Comparison), "only recordings are light, and they take no set"
            return found

    worst = compare_each(feeds.named, feeds.total, compare_on, feeds.notes)
    for outputs in saved:
        outputs.check_count(outputs.used)
    yield worst


@contextmanager
def _compared_once(
    a: object, b: object, feed: object, tolerance: Tolerance, gaps: list[str]
) -> Iterator[Comparison | LightComparison]:
    from tfdbg_cli.app.diff.compiled import CompiledComparer
    from tfdbg_cli.app.diff.objects import call_object, compiled_twin, run_side, same_randomness

    comparer = CompiledComparer(tolerance)
    if (twin := compiled_twin(a, b)) is not None:
        with listening(comparer):
            call_object(twin, feed, comparer)
        gaps += (unseen.part for unseen in comparer.unseen)
        if found := comparer.conclusion():
            yield found
            return
        if comparer.unseen:
            raise Unsupported(" ".join(unseen.reason for unseen in comparer.unseen))
    targets = [a, b]
    finished: dict[int, SideRuns] = {}
    with ExitStack() as cleanup:
        # A model goes last, so that with no feed it can take the other side's.
        for index in sorted((0, 1), key=lambda index: isinstance(targets[index], LoadedModel)):
            other = finished.get(1 - index)
            with listening(comparer), same_randomness(targets[index]) if other is None else nullcontext():
                finished[index] = run_side(targets[index], feed, other, cleanup)
        compiled = comparer.conclusion()
        gaps += (unseen.part for unseen in comparer.unseen)
        if compiled and comparer.has_diverged:
            yield compiled
        elif cut_short := [unseen.reason for unseen in comparer.unseen if unseen.cut_short]:
            raise Unsupported(" ".join(cut_short))
        elif light := compare_lightly(finished[0], finished[1], tolerance):
            gaps.append("the tensors, which a light recording does not hold")
            yield light
        else:
            yield compare_sides(finished[0], finished[1], tolerance, gaps)


def compare_sides(first: SideRuns, second: SideRuns, tolerance: Tolerance, gaps: list[str] | None = None) -> Comparison:
    """Compare the runs pair by pair. Returns the first comparison that fails, or else the last one."""
    found: Comparison | None = None
    refusal: Unsupported | None = None
    count, gaps = 0, [] if gaps is None else gaps
    missed = [unseen for side in (first, second) for unseen in side.unseen if unseen.cut_short]
    warnings: list[str] = []
    our_health, their_health = _recorded_health(first), _recorded_health(second)
    for ours, theirs in _run_pairs(first, second):
        ours.health = ours.health or our_health.get((ours.number, ours.rank))
        theirs.health = theirs.health or their_health.get((theirs.number, theirs.rank))
        try:
            found = compare(Side("A", _named(first, ours), ours), Side("B", _named(second, theirs), theirs), tolerance)
        except Unsupported as error:
            refusal = error
            if ours.results or theirs.results:
                # A run in which one side has no result, such as its set-up, has nothing to compare.
                had_both = bool(ours.results and theirs.results)
                missed.append(Unseen(f"run #{ours.number}", f"In run #{ours.number}: {error}", cut_short=had_both))
            continue
        if found.verdict in (Verdict.DIVERGE, Verdict.ERROR):
            break
        count += 1
        missed += found.unseen
        warnings += found.warnings
        gaps += _only_sampled(found)
    else:
        ends = first.runs[-1], second.runs[-1]
        if any(run.error for run in ends):  # in a run that the other side lacks
            found = compare(Side("A", _named(first, ends[0]), ends[0]), Side("B", _named(second, ends[1]), ends[1]))
    if found is None:
        raise refusal or Unsupported("The two sides have no run with the same number. Record the same steps of each.")
    if count > (found.verdict in (Verdict.SAME, Verdict.UNCHECKED)):
        found.notes.append(f"{counted(count, 'pair')} of runs {'was' if count == 1 else 'were'} the same.")
    if len(first.runs) != len(second.runs):
        found.notes.append(f"A has {counted(len(first.runs), 'run')}, and B has {len(second.runs):,}.")
        if min(len(first.runs), len(second.runs)) > 1 or first.runs[0].runtime.name == second.runs[0].runtime.name:
            missed.append(Unseen("the runs that only one side has", ""))
    found.warnings = warnings[:1]
    for unseen in missed:
        found.missed(unseen)
    gaps += (unseen.part for unseen in missed)
    return _inside_the_optimiser(found, first, second) or found


def _recorded_health(side: SideRuns) -> dict[tuple[int, int | None], StepHealth]:
    """A recording keeps these apart from its runs. They show an optimizer's step that ran no op."""
    runs = side.runs
    if not isinstance(runs, RecordedRuns):
        return {}
    ranks = [reader.rank for reader in runs.readers]
    return {(entry.run, rank): entry.health for rank in ranks for entry in runs.recorded_health(rank).log.training}


def _only_sampled(comparison: Comparison) -> Iterator[str]:
    sampled = (pair for pair in comparison.results if pair.metrics and pair.metrics.sampled)
    return (f"all of {pair.subject.name}" for pair in sampled)


def _named(side: SideRuns, run: Run) -> str:
    rank = "" if run.rank is None else f", rank {run.rank}"
    return f"{side.description}, {run_name(run)}{rank}" if len(side.runs) > 1 else side.description


def _run_pairs(first: SideRuns, second: SideRuns) -> Iterator[tuple[Run, Run]]:
    ours, theirs = as_runs(first.runs), as_runs(second.runs)
    if not (first.is_model or second.is_model) and (aligned := pairs_by_step(ours, theirs)):
        yield from ((ours[a], theirs[b]) for a, b in aligned)
        return
    if min(len(ours), len(theirs)) == 1:
        yield first.last_fed, second.last_fed
        return
    indices = {theirs.identity(index): index for index in range(len(theirs))}
    for index in range(len(ours)):
        if ours.identity(index) in indices:
            yield ours[index], theirs[indices[ours.identity(index)]]


def _inside_the_optimiser(found: Comparison, first: SideRuns, second: SideRuns) -> Comparison | None:
    """If the nodes agree one by one and the real results do not, the graphs that really ran are compared."""
    origin = found.origin
    if (
        origin is None
        or origin.culprit.is_certain
        or not origin.pair.is_result
        or origin.inherited > origin.added / 100
    ):
        return None
    sides = [_optimized(first), _optimized(second)]
    if sides == [first, second]:
        return None
    a, b = (Side(label, side.description, side.last_fed) for label, side in zip("AB", sides, strict=True))
    deeper = compare(a, b, found.tolerance)
    return deeper if deeper.error > found.error / 2 and not (deeper.origin and deeper.origin.pair.is_result) else None


def _optimized(side: SideRuns) -> SideRuns:
    """A run of the side's optimised graph, or the side itself if it has none."""
    opened = live_model(side.runs[-1]) if side.is_model else None
    model = opened.model.optimized() if opened else None
    return run_model(side.description, model, side.feed) if model else side
