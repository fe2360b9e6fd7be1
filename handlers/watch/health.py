"""The command that shows how training is going."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Annotated

from tfdbg_cli.analysis.health.from_statistics import entries_from_statistics
from tfdbg_cli.analysis.health.spikes import Spike, spikes_in
from tfdbg_cli.analysis.health.weights import WeightTable, weight_table
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import counted
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.watch.health_curves import Curve, StepAxis, curve_lines
from tfdbg_cli.handlers.watch.health_table import Order, outlier_summary, sampling_note, weight_lines
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import CommandLine, Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.health import HealthEntry, StepHealth
from tfdbg_cli.trace.run import RunKind

_MOST_SPIKES_NAMED = 2
_UNMEASURED = StepHealth()
_NO_FIGURES = "There are no health figures: no training step has been seen."
_FROM_STATISTICS = (
    "These were worked out from the statistics of the last kept runs, so the gradient norms include any loss scale, "
    "and the steps may be miscounted. The learning rate, update ratios and dead units are missing."
)


@dataclass(frozen=True)
class JobHealth:
    """The figures of the shown rank, as they are now. The program may go on meanwhile."""

    training: Sequence[HealthEntry]
    evaluation: Sequence[HealthEntry]
    notes: Sequence[str]


def shown_rank(debugger: Debugger) -> int | None:
    return debugger.current_run.rank if debugger.current_run else None


def job_health(debugger: Debugger) -> JobHealth:
    log, notes = as_runs(debugger.runs).recorded_health(shown_rank(debugger)) or (debugger.health, [])
    if log.stride > 1:
        notes.append(f"Of the older steps, one in {log.stride:,} is kept, and the worst of each stretch.")
    # A wrapped call is logged before its backward pass has given it any figures.
    measured = [entry for entry in log.training.copy() if entry.health != _UNMEASURED]
    return JobHealth(measured, log.evaluation.copy(), notes)


@command(family="Watch", needs_pause=False)
def health(
    debugger: Debugger,
    screen: Screen,
    line: CommandLine,
    *,
    step: Annotated[int | None, Flag(help="the training step whose weights to list")] = None,
    order: Annotated[Order, Flag("-o", help="how to sort the weights")] = "model",
) -> Output:
    """Show how training is going: the loss, gradient norm and learning rate over the steps, and a table of the weights.

    Gradient norms are exact, and are taken before clipping. Figures marked ~ are sampled. Click a bar for its step.
    """
    job = job_health(debugger)
    rank = shown_rank(debugger)
    if not job.training and (derived := entries_from_statistics(debugger.runs, rank)):
        job = JobHealth(derived, job.evaluation, [*job.notes, _FROM_STATISTICS])
    if not job.training:
        notes = job.notes or [_NO_FIGURES]
        data = {"steps": [], "weights": [], "evaluation": _evaluation_data(job), "notes": notes}
        return Output([text for note in notes for text in wrapped(note, screen)], data)
    entries = job.training
    position = _shown_position(debugger, entries) if step is None else _position_of(step, entries)
    entry, table = entries[position], weight_table(entries, position)
    spikes = {earlier.step: found for index, earlier in enumerate(entries) if (found := spikes_in(entries, index))}
    notes = [*_notes_on_step(entries, position, table), *job.notes]
    top = [
        *_headline(entry, rank, job, screen),
        *_gaps(debugger, screen),
        *_events(entries, spikes, screen),
        *outlier_summary(table, screen),
        *_curves(job, spikes, entry.step, screen),
    ]
    footer = [text for note in notes for text in wrapped(note, screen, style=Style.DIM)]
    lines = chain_lines(top, weight_lines(table, order, line.line, screen), footer)
    return Output(lines, lambda: _data(job, entry, table, spikes, notes))


def _shown_position(debugger: Debugger, entries: Sequence[HealthEntry]) -> int:
    """The newest step, unless the run on screen went wrong or is an older one that the user chose."""
    run, kept = debugger.current_run, as_runs(debugger.runs)
    newest = len(entries) - 1
    if not (run and debugger.paused and run.finished and run.kind is RunKind.TRAINING and len(kept)):
        return newest
    if run.number >= kept.identity(len(kept) - 1)[0] and not debugger.detectors.may_be_faulty(run):
        return newest
    own = (index for index, entry in enumerate(entries) if entry.step == run.step or entry.run == run.number)
    return next(own, newest)


def _position_of(step: int, entries: Sequence[HealthEntry]) -> int:
    nearest = min(reversed(range(len(entries))), key=lambda position: abs(entries[position].step - step))
    if entries[nearest].step != step:
        raise BadArguments(
            f"Step {step:,} has no figures. They go from step {entries[0].step:,} to {entries[-1].step:,}, "
            f"and the nearest that is kept is {entries[nearest].step:,}."
        )
    return nearest


def _headline(entry: HealthEntry, rank: int | None, job: JobHealth, screen: Screen) -> list[RichLine]:
    figures, last = entry.health, job.training[-1].step
    title = f"Step {entry.step:,}" + (f" of {last:,}" if entry.step != last else "")
    title += "" if rank is None else f", rank {rank}"
    evaluated = next((earlier for earlier in reversed(job.evaluation) if earlier.step <= entry.step), None)
    named = {
        "loss": figures.loss,
        "grad norm": figures.grad_norm,
        "lr": figures.lr,
        "eval loss": evaluated.health.loss if evaluated else None,
    }
    parts = [
        RichLine(dim(f"{name} "), Span(number(figure, 4), Style.BOLD if math.isfinite(figure) else Style.ERROR))
        for name, figure in named.items()
        if figure is not None
    ]
    skipped = Span("update skipped" if figures.skipped else "", Style.WARNING)
    return pack_lines([Span(title, Style.TITLE), *parts, skipped], screen, gap="   ")


def _gaps(debugger: Debugger, screen: Screen) -> list[RichLine]:
    """Says so if the job was killed or the watch gave up, since the curves would then simply stop."""
    unseen = debugger.current_run.unseen if debugger.current_run else []
    return [line for part in unseen if part.cut_short for line in wrapped(part.reason, screen, style=Style.WARNING)]


def _step_link(step: int) -> Span:
    return link(f"step {step:,}", f"health --step {step}")


def _events(entries: Sequence[HealthEntry], spikes: dict[int, list[Spike]], screen: Screen) -> list[RichLine]:
    """A line for each thing that happened: the last spikes, the first NaN, and skipped updates."""
    broken = next((entry for entry in entries if _nonfinite_figure(entry.health)), None)
    spiking = [entry for entry in entries if entry.step in spikes]
    lines = []
    for entry in spiking[-_MOST_SPIKES_NAMED:]:
        spike = spikes[entry.step][0]
        what = f": {spike.figure.words} {number(spike.value)}, usually {number(spike.band.usual)}"
        parts = [RichLine(Span("▲ Spike", Style.WARNING), " at ", _step_link(entry.step), what)]
        lines += pack_lines([*parts, dim(_largest_gradient(entry.health))], screen)
    if (earlier := len(spiking) - _MOST_SPIKES_NAMED) > 0:
        first = _step_link(spiking[0].step)
        lines.insert(0, RichLine(dim(f"▲ {counted(earlier, 'earlier spike')}, from "), first))
    if broken:
        trouble = Span(f"✗ The {_nonfinite_figure(broken.health)} is first NaN or Inf", Style.ERROR)
        outcome = ", whose update was skipped" if broken.health.skipped else ""
        lines.append(RichLine(trouble, " at ", _step_link(broken.step), outcome))
    if skipped := [entry.step for entry in entries if entry.health.skipped]:
        count = f"{counted(len(skipped), 'kept step')} skipped the update; the last is "
        lines.append(RichLine(dim(count), _step_link(skipped[-1])))
    return lines


def _nonfinite_figure(figures: StepHealth) -> str | None:
    """Gradients that overflow under a loss scale do not count, since their update is skipped."""
    if not math.isfinite(figures.loss or 0):
        return "loss"
    return None if figures.skipped or math.isfinite(figures.grad_norm or 0) else "gradient norm"


def _largest_gradient(figures: StepHealth) -> str:
    if not figures.names:
        return ""
    _, name = max(zip(figures.grad_norms, figures.names, strict=True))
    return f"(largest gradient: {shortened(name, 40)})"


def _curves(job: JobHealth, spikes: dict[int, list[Spike]], chosen: int, screen: Screen) -> list[RichLine]:
    def points(entries: Sequence[HealthEntry], read: Callable[[StepHealth], float | None]) -> list[tuple[int, float]]:
        return [(entry.step, figure) for entry in entries if (figure := read(entry.health)) is not None]

    def marked(field: str) -> set[int]:
        return {step for step, found in spikes.items() for spike in found if spike.figure.field == field}

    def applied_norm(figures: StepHealth) -> float | None:
        return None if figures.skipped and not math.isfinite(figures.grad_norm or 0) else figures.grad_norm

    height = 3 if screen.height < 30 else 5
    curves = [
        Curve("loss", points(job.training, lambda figures: figures.loss), height, marked("loss")),
        Curve("eval loss", points(job.evaluation, lambda figures: figures.loss), height // 2),
        Curve("grad norm", points(job.training, applied_norm), (height + 1) // 2, marked("grad_norm")),
        Curve("lr", points(job.training, lambda figures: figures.lr), height // 2, is_linear=True),
    ]
    steps = [entry.step for entry in job.training]
    axis = StepAxis(min(steps), max(steps), screen)
    return [*(line for curve in curves if curve.points for line in curve_lines(curve, axis)), axis.line(chosen)]


def _notes_on_step(entries: Sequence[HealthEntry], position: int, table: WeightTable) -> list[str]:
    entry, notes = entries[position], []
    with_weights = [other.step for other in entries if other.health.names]
    if table.weights:
        notes += sampling_note(table)
    elif with_weights:
        nearest = min(with_weights, key=lambda step: abs(step - entry.step))
        notes.append(f"Step {entry.step:,} keeps no figures by weight. The nearest that does is {nearest:,}.")
    figures = {"loss": "loss", "grad_norm": "gradient norms", "lr": "learning rate"}
    if missing := [name for key, name in figures.items() if all(getattr(e.health, key) is None for e in entries)]:
        notes.append(f"Not seen in this job: the {' and the '.join(missing)}.")
    if entry.health.recomputed:
        notes.append("The figures come from a second pass over the step, which may round differently.")
    return notes


def _evaluation_data(job: JobHealth) -> list[dict[str, object]]:
    return [{"step": entry.step, "loss": entry.health.loss, "batches": entry.batches} for entry in job.evaluation]


def _data(
    job: JobHealth, shown: HealthEntry, table: WeightTable, spikes: dict[int, list[Spike]], notes: Sequence[str]
) -> dict[str, object]:
    steps = [
        {
            "step": step,
            "loss": figures.loss,
            "grad_norm": figures.grad_norm,
            "lr": figures.lr,
            "run": run,
            "skipped": figures.skipped,
            "spike": step in spikes,
        }
        for step, run, figures, _ in job.training
    ]
    return {
        "steps": steps,
        "weights": [{key: field for key, field in vars(weight).items() if key != "trend"} for weight in table.weights],
        "evaluation": _evaluation_data(job),
        "step": shown.step,
        "sampled_at": table.sampled_at,
        "notes": notes,
    }


COMMANDS = [health]
