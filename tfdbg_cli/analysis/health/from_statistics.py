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
    """An entry for each of the last training runs that can be read. A run with no step counts by its number."""
    listed = as_runs(runs)
    positions = [position for position in range(len(listed)) if listed.identity(position)[1] == rank][-_MOST_RUNS:]
    entries: list[HealthEntry] = []
    for done, position in enumerate(positions):
        report_progress("Reading runs", done, len(positions))
        with suppress(BadInput):
            run = listed[position]
            if run.kind is RunKind.TRAINING and (health := _figures(run)):
                put(entries, HealthEntry(run.step or run.number, run.number, health))
    return entries


def _figures(run: Run) -> StepHealth | None:
    gradients = (tensor for tensor in run.results if tensor.role is Role.GRADIENT and tensor.gradient_of)
    norms = _norms({tensor.gradient_of.name: tensor for tensor in gradients if tensor.gradient_of})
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
