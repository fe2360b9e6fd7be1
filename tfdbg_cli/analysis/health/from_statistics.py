"""Works out what health figures it can from tensors' statistics, for runs that were recorded without any."""

import math
from collections.abc import Sequence
from contextlib import suppress

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.progress import report_progress
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.trace.health import HealthEntry, StepHealth, put, total_norm
from tfdbg_cli.trace.model import Phase, Role, Tensor
from tfdbg_cli.trace.run import Run, RunKind

_MOST_RUNS = 100  # each has to be read whole


def entries_from_statistics(runs: Sequence[Run], rank: int | None) -> list[HealthEntry]:
    """An entry for each of the last training runs that can be read.

    A run that was recorded without its step gets its own number, less the runs read before it that did not train.
    """
    listed = as_runs(runs)
    positions = [position for position in range(len(listed)) if listed.identity(position)[1] == rank][-_MOST_RUNS:]
    entries: list[HealthEntry] = []
    other_runs = 0
    for done, position in enumerate(positions):
        report_progress("Reading runs", done, len(positions))
        with suppress(BadInput):
            if listed.place_in_job(position)[0] is not RunKind.TRAINING:
                other_runs += 1
            elif health := _figures(run := listed[position]):
                put(entries, HealthEntry(run.step or run.number - other_runs, run.number, health))
    return entries


def _figures(run: Run) -> StepHealth | None:
    results = (tensor for tensor in run.results if tensor.role is Role.GRADIENT)
    gradients = {tensor.gradient_of.name: tensor for tensor in results if tensor.gradient_of}
    norms = _norms({name: gradients[name] for name in (*run.graph.weights, *gradients) if name in gradients})
    weights = {name: weight for name, weight in run.graph.weights.items() if name in norms}
    loss = _loss(run)
    if loss is None and not norms:
        return None
    grad_norms = list(norms.values())
    total = total_norm(grad_norms) if norms else None
    return StepHealth(loss, None, total, tuple(norms), grad_norms, weight_norms=_norms(weights))


def _norms(tensors: dict[str, Tensor]) -> dict[str, float]:
    norms = {}
    for name, tensor in tensors.items():
        stats = tensor.stats
        if stats and not stats.finite:
            norms[name] = math.nan if stats.nan else math.inf
        elif stats and stats.mean is not None and stats.std is not None:
            norms[name] = math.hypot(stats.mean, stats.std) * math.sqrt(stats.size)
    return norms


def _loss(run: Run) -> float | None:
    """The last scalar result that was computed before the backward pass."""
    backward = next((execution for execution in run.executions if execution.node.phase is Phase.BACKWARD), None)
    scalars = {
        tensor.producer.position: tensor.stats
        for tensor in run.results
        if backward and tensor.producer and tensor.producer.position < backward.position
        if tensor.stats and tensor.stats.size == 1
    }
    if not scalars:
        return None
    stats = scalars[max(scalars)]
    if stats.finite:
        return stats.mean
    return math.nan if stats.nan else math.inf if stats.posinf else -math.inf
