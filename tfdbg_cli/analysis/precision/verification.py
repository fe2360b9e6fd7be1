"""Runs the search on a part of the inputs, and tests the model that it wrote on all of them."""

import statistics
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from tfdbg_cli.analysis.precision.error import ErrorFunction, Sample, has_nan, relative_error
from tfdbg_cli.analysis.precision.outcome import Errors, Outcome
from tfdbg_cli.analysis.precision.search import Search, error_on
from tfdbg_cli.core.errors import BadInput, describe_exception
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.trace.conversion import Converter, LoadedModel, Values

ReadFeed = Callable[[int], tuple[str, Values]]  # gives the name and the values of the input at a position

_FEWEST_TO_HOLD_OUT = 3
_MOST_SEARCHED = 24
_MOST_ADDED = 4  # held-out inputs that join the search after a model has failed on them
_MOST_ROUNDS = 3
# The search aims this far below the goal. The worst of a few inputs says less about the next than the worst of many.
_MARGIN, _MARGIN_OF_FEW, _MANY = 0.1, 0.2, 16
_TIMED_ROUNDS, _MOST_TIMING_SECONDS = 15, 2.0


def convert_within(
    converter: Converter,
    read: ReadFeed,
    count: int,
    goal: float,
    measure: ErrorFunction,
    keep: Collection[str],
    path: Path,
) -> Outcome:
    """If the outcome is met, the model is at `path`. Otherwise, what is there must be thrown away."""
    searched = searched_positions(count)
    samples = [_sample(converter, read, position) for position in searched]
    _require_repeatable(converter, samples[0], measure, goal)
    margin = _MARGIN if len(samples) >= _MANY else _MARGIN_OF_FEW
    search, files = Search(converter, measure, keep), [path, *converter.companions(path)]
    added: list[str] = []
    for _ in range(_MOST_ROUNDS):
        outcome = Outcome(converter.dtype, goal, goal * (1 - margin), converter.size, measure is relative_error)
        outcome.chosen = search.run(samples, outcome.target) or search.best(goal)
        outcome.trials = search.trials
        if outcome.chosen is None:
            outcome.chosen = min(search.trials, key=lambda trial: (trial.error, trial.size), default=None)
            break
        for file in files:
            file.unlink(missing_ok=True)
        outcome.chosen.candidate.save(path)
        written = converter.load(path)
        outcome.chosen = replace(outcome.chosen, size=sum(file.stat().st_size for file in files))
        names, errors = _verify(converter, written, read, count, measure)
        held_out = sorted(set(range(count)).difference(searched), key=lambda position: -errors[position])
        outcome.searched, outcome.held_out = (_summary(part, names, errors) for part in (searched, held_out))
        if outcome.error <= goal:
            outcome.is_met, outcome.seconds = True, _seconds(converter.original, written, samples[0].feed)
            break
        failed = [position for position in held_out[:_MOST_ADDED] if errors[position] > goal]
        if not failed:
            break
        added += [names[position] for position in failed]
        searched += failed
        samples[:0] = (_sample(converter, read, position) for position in failed)
    outcome.keep = search.kept_in_order(outcome.chosen) if outcome.chosen else []
    outcome.notes += (f"The scheme {scheme.name} failed: {reason}" for scheme, reason in search.failures.items())
    if added and outcome.is_met:
        moved = counted(len(added), "held-out input")
        outcome.notes.append(f"An earlier model missed the goal on {moved}, so the search took in: {', '.join(added)}.")
    return outcome


def searched_positions(count: int) -> list[int]:
    """Two thirds of the inputs, up to a limit. They are spread over the set, which may be sorted by class or length."""
    if count < _FEWEST_TO_HOLD_OUT:
        return list(range(count))
    return sorted(np.random.default_rng(0).permutation(count)[: min(2 * count // 3, _MOST_SEARCHED)].tolist())


def _sample(converter: Converter, read: ReadFeed, position: int) -> Sample:
    name, feed = read(position)
    try:
        expected = converter.original.run(feed)
    except Exception as error:
        raise BadInput(f"The float32 model fails on {name}: {describe_exception(error)}") from None
    if has_nan(expected):
        raise BadInput(f"The float32 model gives NaN on {name}, so there is nothing to match. tfdbg check says why.")
    return Sample(name, feed, expected)


def _require_repeatable(converter: Converter, sample: Sample, measure: ErrorFunction, goal: float) -> None:
    if (noise := measure(sample.expected, converter.original.run(sample.feed))) > goal:
        raise BadInput(
            f"On {sample.name}, two runs of the float32 model have an error of {noise:.3g}, which is over the goal. "
            "Turn the model's random ops off, or use an error function that gives 0 for equal results."
        )


def _verify(
    converter: Converter, written: LoadedModel, read: ReadFeed, count: int, measure: ErrorFunction
) -> tuple[list[str], list[float]]:
    """The name and the error of every input. Only one input is in memory at a time."""
    names, errors = [], []
    for position in range(count):
        report_progress("Verifying", position, count)
        sample = _sample(converter, read, position)
        names.append(sample.name)
        errors.append(error_on(written, sample, measure)[0])
    return names, errors


def _summary(positions: Sequence[int], names: Sequence[str], errors: Sequence[float]) -> Errors | None:
    if not positions:
        return None
    worst = max(positions, key=errors.__getitem__)
    return Errors(len(positions), errors[worst], sum(errors[at] for at in positions) / len(positions), names[worst])


def _seconds(original: LoadedModel, written: LoadedModel, feed: Values) -> tuple[float, float]:
    """The median time of each. They take turns, so that other work on the machine slows both alike."""
    times: tuple[list[float], list[float]] = [], []
    deadline = time.perf_counter() + _MOST_TIMING_SECONDS
    while len(times[0]) < _TIMED_ROUNDS and (len(times[0]) < 3 or time.perf_counter() < deadline):
        for model, taken in zip((original, written), times, strict=True):
            start = time.perf_counter()
            model.run(feed)
            taken.append(time.perf_counter() - start)
    return statistics.median(times[0]), statistics.median(times[1])
