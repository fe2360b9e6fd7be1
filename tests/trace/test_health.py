"""The log of a job's health figures."""

import math
import random
from types import SimpleNamespace

import pytest

from tfdbg_cli.trace.health import HealthLog, StepHealth, total_norm


def run_of(step, kind="training", number=None, **figures):
    return SimpleNamespace(earlier_health=(), number=number or step, step=step, kind=kind, health=StepHealth(**figures))


def test_long_job_is_thinned_but_keeps_its_start_its_end_and_its_spikes():
    chance, log = random.Random(0), HealthLog()
    spikes = set(chance.sample(range(1_001, 99_000, 5_002), 10))
    for step in range(1, 100_001):
        loss = 50.0 if step in spikes else 1 + chance.random()
        log.add(run_of(step, loss=loss, grad_norm=1.0, names=("w",), grad_norms=[1.0]))
    steps = [entry.step for entry in log.training]
    assert steps == sorted(set(steps))
    assert 2_000 < len(steps) < 9_000
    assert steps[:10] == list(range(1, 11))
    assert steps[-200:] == list(range(99_801, 100_001))
    assert spikes <= set(steps)
    assert set(range(log.stride, 100_000, log.stride)) <= set(steps)
    assert all(entry.health.names for entry in log.training[-200:])
    assert sum(bool(entry.health.names) for entry in log.training) < 700


def test_step_has_one_entry_and_its_evaluation_is_a_mean():
    log = HealthLog()
    log.add(run_of(1, number=1, loss=9.0))
    log.add(run_of(1, number=2, loss=2.0))
    for number, loss in [(3, 1.0), (4, 2.0), (4, 2.0), (5, 6.0)]:
        log.add(run_of(1, "evaluation", number, loss=loss))
    assert [(entry.step, entry.health.loss) for entry in log.training] == [(1, 2.0)]
    assert [(entry.step, entry.health.loss, entry.batches) for entry in log.evaluation] == [(1, pytest.approx(3), 3)]


def test_total_norm_does_not_hide_a_nan_behind_an_inf():
    assert total_norm([3.0, 4.0]) == 5
    assert math.isnan(total_norm([math.inf, math.nan]))
