"""Compares two jobs by their health figures, step by step, where a light recording has no ops to compare."""

from dataclasses import dataclass

from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Cause, CauseCode, Verdict, origin_json, place_json
from tfdbg_cli.analysis.health.divergence import FigurePair, LogComparison, compare_logs
from tfdbg_cli.app.coverage import names_of
from tfdbg_cli.app.diff.sides import SideRuns
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.handlers.render.formatting import number
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.recording.runs import RecordedRuns
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Style

_MOST_DIFFERENCES = 6
_ONLY_FIGURES = (
    "A light recording has no ops, so only the loss, the learning rate and the gradient norms were compared. "
    "To find the op, record those steps of each job without --light."
)


@dataclass(frozen=True)
class LightComparison:
    names: tuple[str, str]
    rank: int | None
    logs: LogComparison
    notes: list[str]
    unseen: list[Unseen]  # why a job's figures stop short

    @property
    def verdict(self) -> Verdict:
        if self.logs.diverges_at is not None:
            return Verdict.DIVERGE
        return Verdict.UNCHECKED if self.unseen else Verdict.SAME

    def lines(self, screen: Screen) -> list[RichLine]:
        logs, rank = self.logs, "" if self.rank is None else f" of rank {self.rank}"
        span = f"{counted(len(logs.steps), 'step')} that both have, from {logs.steps[0]:,} to {logs.steps[-1]:,}"
        if self.verdict is Verdict.UNCHECKED:
            text = f"Unchecked. Not compared: {names_of(self.unseen)}. The figures are the same over the {span}."
            lines = wrapped(text, screen, style=Style.WARNING)
        elif logs.diverges_at is None:
            lines = wrapped(f"The figures are the same over the {span}.", screen, style=Style.GOOD)
        else:
            lines = wrapped(
                f"The jobs diverge at step {logs.diverges_at:,}{rank}, of the {span}.", screen, 0, Style.ERROR
            )
        details = [f"A is {self.names[0]}, and B is {self.names[1]}."]
        details += map(_sentence, logs.differences[:_MOST_DIFFERENCES])
        if len(logs.differences) > _MOST_DIFFERENCES:
            details.append(f"{counted(len(logs.differences) - _MOST_DIFFERENCES, 'more figure')} differ.")
        if logs.identical_until is not None:
            details.append(f"They are identical up to step {logs.identical_until:,}.")
        lines += [line for detail in details for line in wrapped(detail, screen, indent=2)]
        return lines + [line for note in self.notes for line in wrapped(note, screen, style=Style.DIM)]

    def to_json(self) -> dict[str, object]:
        """The fields of any other comparison, but the origin has a step and no node."""
        ranked = []
        for pair in self.logs.differences:
            place = place_json(None, None)
            place["tensor"], place["step"], place["rank"] = pair.name, self.logs.diverges_at, self.rank
            origin = origin_json(place, Cause(CauseCode.UNEXPLAINED_DIFFERENCE, _sentence(pair)))
            ranked.append({**origin, "a": pair.a, "b": pair.b})
        return {
            "verdict": self.verdict.value,
            "origin": ranked[0] if ranked else None,
            "chain": [],
            "ranked": ranked,
            "results": [],
            "sides": {label: {"name": name} for label, name in zip("AB", self.names, strict=True)},
            "steps": len(self.logs.steps),
            "notes": self.notes,
            "unseen": list(dict.fromkeys(unseen.part for unseen in self.unseen)),
        }


def _sentence(pair: FigurePair) -> str:
    a, b = ("missing" if figure is None else number(figure, 6) for figure in (pair.a, pair.b))
    return f"{pair.words[0].upper()}{pair.words[1:]} is {a} in A, and {b} in B."


def compare_lightly(first: SideRuns, second: SideRuns, tolerance: Tolerance) -> LightComparison | None:
    """The rank that parts first. None unless both sides are recordings, and one of them is a light one."""
    ours, theirs = first.runs, second.runs
    if not (isinstance(ours, RecordedRuns) and isinstance(theirs, RecordedRuns) and (ours.is_light or theirs.is_light)):
        return None
    comparisons = []
    unseen = [missed for side in (first, second) for missed in side.unseen if missed.cut_short]
    ranks = [reader.rank for reader in ours.readers]
    for rank in [reader.rank for reader in theirs.readers if reader.rank in ranks] or ranks[:1]:
        a, b = ours.recorded_health(rank), theirs.recorded_health(rank)
        logs = compare_logs(a.log.training, b.log.training, tolerance)
        if logs.steps:
            notes = list(dict.fromkeys([_ONLY_FIGURES, *a.notes, *b.notes, *(missed.reason for missed in unseen)]))
            comparisons.append(LightComparison((first.description, second.description), rank, logs, notes, unseen))
    if not comparisons:
        raise Unsupported("The two jobs have figures for no training step in common, so there is nothing to compare.")
    return min(comparisons, key=lambda found: (found.logs.diverges_at is None, found.logs.diverges_at or 0))
