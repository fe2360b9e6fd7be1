"""Commands for a step that is held before its update: find the rows to blame, run the step again, or drop it."""

from dataclasses import asdict
from pathlib import Path
from typing import Annotated

from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.analysis.health.spikes import SpikeFinding
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.samples import Ranking, Sample, Symptom
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import Stop, StopCondition
from tfdbg_cli.handlers.inspect.value_file import save_values
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.handlers.run.held_step import action_links
from tfdbg_cli.handlers.run.stops import opening
from tfdbg_cli.shell.declare import Flag, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style, link
from tfdbg_cli.trace.run import Capability, Run

_BAR_WIDTH = 10
_FIGURE_WORDS = {Symptom.LOSS: "loss", Symptom.GRAD_NORM: "gradient norm"}


@command(family="Step", needs=Capability.LIVE)
def samples(
    debugger: Debugger,
    screen: Screen,
    *,
    save: Annotated[Path | None, Flag("-w", help="also save the batch's tensors, as .npz")] = None,
) -> Output:
    """Rank the batch's rows by their part in the fault or the spike, with their indices in the data set.

    The step is run again with some rows replaced by others, and all that these trials change is put back. It needs a
    stop before the update, which `--light` gives.
    """
    run = debugger.held_run("samples")
    if run.batch is None or not run.finished:
        raise Unsupported("samples needs the whole step. (continue goes to its end)")
    if save and save.suffix != ".npz":
        raise BadArguments(f"The batch is saved as a NumPy archive, so name the file {save.stem}.npz.")
    saved = wrapped(save_values(run.batch.values(), save), screen) if save else []
    symptom = _symptom(debugger)
    if (samples, symptom) not in run.indexes:  # the trials are slow, and a resize runs this command again
        run.indexes[samples, symptom] = run.batch.rank(symptom)
    ranking: Ranking = run.indexes[samples, symptom]
    links = [span for span in action_links(debugger) if span.command != "samples"]
    notes = [*ranking.notes, *(["The trials leave out what you injected."] if run.edits else [])]
    heading = [
        *saved,
        *wrapped(_summary(ranking, run), screen, style=Style.BOLD),
        *(line for note in notes for line in wrapped(note, screen, style=Style.WARNING)),
        *pack_lines([link("[save the batch]", f"samples -w batch-{run.step}.npz"), *links], screen),
    ]
    rows = table(ranking.samples, _columns(ranking), screen)
    return Output(chain_lines(heading, rows), lambda: [asdict(sample) for sample in ranking.samples])


def _symptom(debugger: Debugger) -> Symptom:
    if spikes := _spikes_in(debugger):
        return Symptom.LOSS if CauseCode.LOSS_SPIKE in spikes else Symptom.GRAD_NORM
    return Symptom.NONFINITE if debugger.fault() else Symptom.LOSS


def _spikes_in(debugger: Debugger) -> list[CauseCode]:
    finding = debugger.fault()
    return [spike.figure.code for spike in finding.spikes] if isinstance(finding, SpikeFinding) else []


def _summary(ranking: Ranking, run: Run) -> str:
    symptom = ranking.symptom
    rows = f"{counted(len(ranking.samples), 'row')} of step {run.step}"
    if symptom is not Symptom.NONFINITE:
        return f"The {rows}, by the share of the {_FIGURE_WORDS[symptom]} that goes if an ordinary row replaces it."
    guilty = sum(sample.part > 0 for sample in ranking.samples)
    return f"{guilty or 'None'} of the {rows} {'set' if guilty > 1 else 'sets'} off the fault."


def _columns(ranking: Ranking) -> list[Column[Sample]]:
    def part(sample: Sample) -> Span:
        text = f"{'~' * sample.estimated}{round(sample.part * 100)}%"
        return Span(text, Style.ERROR) if sample.part * len(ranking.samples) > 3 else Span(text)

    def remark(sample: Sample) -> RichLine:
        bar = "█" * round(min(max(sample.part, 0), 1) * _BAR_WIDTH)
        found = f" NaN or Inf in {', '.join(sample.nonfinite)}" if sample.nonfinite else ""
        return RichLine(dim(bar), Span(found, Style.ERROR))

    columns: list[Column[Sample]] = [Column("row", lambda sample: str(sample.row), right=True)]
    if any(sample.micro_batch for sample in ranking.samples):
        columns.append(Column("micro-batch", lambda sample: str(sample.micro_batch), right=True))
    if any(sample.index is not None for sample in ranking.samples):
        columns.append(Column("data set index", lambda sample: "" if sample.index is None else str(sample.index), True))
    return [*columns, Column("part", part, right=True), Column("", remark)]


@command(family="Step", needs=Capability.LIVE)
def retry(debugger: Debugger) -> Output:
    """Go back to this step's start, with the weights, buffers and random state that it began with.

    From there you can step, break and inject, and the update uses what the new pass gives. What you injected before
    stays. It needs a stop before the update, which `--light` gives.
    """
    debugger.retry()
    return Output()


@command(family="Step", needs=Capability.LIVE)
def skip(debugger: Debugger, shell: Shell) -> Output:
    """Drop this step's update, and put back the buffers that the step changed. The program stays stopped.

    The weights and the optimizer's state are left as if the script had left the batch out. It needs a stop before
    the update, which `--light` gives.
    """
    debugger.require_skippable()
    if debugger.run.rank is not None and not debugger.other_ranks and _spikes_in(debugger) == [CauseCode.LOSS_SPIKE]:
        raise Unsupported(
            "Only this rank's loss spiked, not the gradient that the ranks share, so the others may not have stopped. "
            "Skipping here alone would leave the ranks with different weights."
        )
    if debugger.stop is not Stop.RUN_END or debugger.must_rewind:  # a retry is under way, and must end first
        debugger.resume(StopCondition(skips=True))
        return Output()
    debugger.drop_update()
    return shell.open_page(lambda screen: opening(debugger, screen))


COMMANDS = [samples, retry, skip]
