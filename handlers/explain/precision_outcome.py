"""The screen of `tfdbg precision`: what it wrote, how that was verified, and error against size."""

import math
from collections.abc import Sequence

from tfdbg_cli.analysis.precision.outcome import Errors, Outcome
from tfdbg_cli.analysis.precision.search import Trial
from tfdbg_cli.core.names import counted, first_few
from tfdbg_cli.handlers.explain.diff_screen import percent
from tfdbg_cli.handlers.profile.text import duration
from tfdbg_cli.handlers.render.formatting import byte_size, number
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import RichLine, Span, Style

_MOST_NAMES = 6
_MOST_REFINED_ROWS = 6
_MOST_REASON_CHARACTERS = 300


def outcome_lines(outcome: Outcome, screen: Screen) -> list[RichLine]:
    lines = wrapped(_headline(outcome), screen, style=Style.GOOD if outcome.is_met else Style.ERROR)
    for text in _facts(outcome):
        lines += wrapped(text, screen)
    if rows := _rows(outcome):
        lines += [RichLine(), *table(rows, _columns(outcome), screen, indent=2)]
    for note in [*_caveats(outcome), *outcome.notes]:
        lines += wrapped(note[:_MOST_REASON_CHARACTERS], screen, style=Style.WARNING)
    return lines


def _error(outcome: Outcome, error: float) -> str:
    if math.isinf(error):
        return "infinite"
    return percent(error) if outcome.is_relative else number(error)


def _share(outcome: Outcome, size: int) -> str:
    return f"{size / outcome.original_size:.1%}"


def _headline(outcome: Outcome) -> str:
    chosen, goal = outcome.chosen, _error(outcome, outcome.goal)
    if chosen is None:
        return f"Nothing was written, because no node of this model can be converted to {outcome.dtype}."
    share, error = f"{_share(outcome, chosen.size)} of the size", _error(outcome, outcome.error)
    if outcome.is_met:
        written = f"Wrote {outcome.output}: {byte_size(chosen.size)}, {share}"
        return f"{written}, with an error of at most {error} (the goal is {goal})."
    missed = f"Nothing was written, because no {outcome.dtype} model was within {goal}."
    if math.isinf(outcome.error):
        return f"{missed} Even the nearest failed, or gave a NaN, an Inf or another shape."
    return f"{missed} The nearest had an error of {error} at {share}."


def _facts(outcome: Outcome) -> list[str]:
    chosen, facts = outcome.chosen, []
    if chosen is None:
        return []
    kept = f"{len(outcome.keep):,} of {counted(chosen.convertible, 'node')} kept in float32"
    names = f": {first_few(outcome.keep, _MOST_NAMES)}" if outcome.keep else ""
    facts.append(f"Scheme: {chosen.scheme.name}, with {kept}{names}.")
    if chosen.failure:
        facts.append(f"It fails with: {chosen.failure[:_MOST_REASON_CHARACTERS]}")
    way = ", also in true float16" if outcome.dtype == "float16" else ""
    if outcome.held_out:
        facts.append(f"Loaded again and run{way}, on {_errors(outcome, outcome.held_out, 'held-out input')}.")
    elif outcome.searched:
        facts.append(f"Loaded again and run{way}, on {_errors(outcome, outcome.searched, 'input')}.")
    if outcome.seconds:
        before, after = outcome.seconds
        change = f"{before / after:.2f}x as fast" if after <= before else f"{after / before:.2f}x as slow"
        caveat = " A CPU widens float16, so this says nothing of a GPU." if outcome.dtype == "float16" else ""
        facts.append(f"One run takes {duration(after * 1e6)} here, against {duration(before * 1e6)}: {change}.{caveat}")
    return facts


def _errors(outcome: Outcome, errors: Errors, noun: str) -> str:
    mean, worst = _error(outcome, errors.mean), _error(outcome, errors.worst)
    return f"{counted(errors.count, noun)}: the mean error is {mean}, and the worst is {worst}, on {errors.worst_input}"


def _caveats(outcome: Outcome) -> list[str]:
    if not (outcome.is_met and outcome.chosen):
        return []
    caveats = []
    if outcome.held_out is None:
        caveats.append(
            "Nothing could be held out, so the error is only that of the inputs that the search saw. "
            "Give a few dozen real inputs."
        )
    if outcome.chosen.error > outcome.target:
        caveats.append("No model met the goal with the usual margin, so other inputs may well exceed it.")
    if outcome.chosen.size >= outcome.original_size:
        caveats.append("The model has so few weights that it is no smaller.")
    return caveats


def _is_chosen(outcome: Outcome, trial: Trial) -> bool:
    return outcome.chosen is not None and trial.candidate is outcome.chosen.candidate


def _rows(outcome: Outcome) -> Sequence[Trial]:
    """Each scheme's first trial, the chosen one, and some of those that no trial beats in both size and error."""
    trials = outcome.trials
    firsts = {trial.scheme: trial for trial in reversed(trials)}.values()
    best = [
        trial
        for trial in sorted(trials, key=lambda trial: trial.size)
        if trial not in firsts and not any(other.size <= trial.size and other.error < trial.error for other in trials)
    ]
    shown = [*firsts, *best[:: math.ceil(len(best) / _MOST_REFINED_ROWS) or 1]]
    rows = [trial for trial in trials if trial in shown or _is_chosen(outcome, trial)]
    return sorted(rows, key=lambda trial: (trial.size, trial.error))


def _columns(outcome: Outcome) -> list[Column[Trial]]:
    def error(trial: Trial) -> Span:
        text = "fails" if trial.failure else _error(outcome, trial.error)
        return Span(text, Style.GOOD if trial.error <= outcome.goal else Style.PLAIN)

    mark = "written" if outcome.is_met else "nearest"
    return [
        Column("scheme", lambda trial: trial.scheme.name),
        Column("in float32", lambda trial: f"{len(trial.kept):,}", right=True),
        Column("size", lambda trial: _share(outcome, trial.size), right=True),
        Column("error in search", error, right=True),
        Column("", lambda trial: Span(mark, Style.BOLD) if _is_chosen(outcome, trial) else ""),
    ]
