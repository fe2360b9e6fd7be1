import math

import numpy as np
import pytest

from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.analysis.health.spikes import spikes_in
from tfdbg_cli.trace.health import HealthEntry, StepHealth

STEPS = np.arange(400)


def decay(random, noise):
    return (0.3 + 5 * np.exp(-STEPS / 40)) * random.lognormal(0, noise, len(STEPS))


HEALTHY = {
    "smooth": lambda random: decay(random, 0.01),
    "noisy": lambda random: decay(random, 0.3),
    "one row a batch": lambda random: random.chisquare(1, len(STEPS)),
    "warm-up": lambda random: np.minimum(0.1 + STEPS / 20, 3) * random.lognormal(0, 0.15, len(STEPS)),
    "crosses zero": lambda random: 1 - STEPS / 100 + random.normal(0, 0.2, len(STEPS)),
    "often zero": lambda random: np.maximum(2 * np.exp(-STEPS / 30) + random.normal(0, 0.1, len(STEPS)), 0),
    "two tasks in turn": lambda random: decay(random, 0.1) * np.where(STEPS % 2, 6, 1),
    "fitted, with hard rows": lambda random: np.exp(-STEPS / 40) * random.lognormal(0, np.minimum(STEPS / 80, 2)),
    "rounding noise": lambda random: np.maximum(0.7**STEPS, 1e-12 * random.lognormal(0, 1, len(STEPS))),
}


def entries_of(losses, norms=None):
    norms = [None] * len(losses) if norms is None else norms
    figures = enumerate(zip(losses, norms, strict=True), 1)
    return [HealthEntry(step, step, StepHealth(loss, grad_norm=norm)) for step, (loss, norm) in figures]


def alarms(entries):
    return [position for position in range(len(entries)) if spikes_in(entries, position)]


@pytest.mark.parametrize("shape", HEALTHY)
def test_a_healthy_curve_raises_no_alarm(shape):
    curves = [HEALTHY[shape](np.random.default_rng(seed)).tolist() for seed in range(20)]
    assert [alarms(entries_of(curve, np.abs(curve).tolist())) for curve in curves] == [[]] * 20


@pytest.mark.parametrize("position", [8, 30, 300])
@pytest.mark.parametrize(("noise", "factor"), [(0.01, 2.5), (0.1, 10), (0.3, 300)])
def test_a_spike_is_found_at_its_step_and_only_there(position, noise, factor):
    for seed in range(5):
        curve = decay(np.random.default_rng(seed), noise)
        curve[position] *= factor
        assert alarms(entries_of(curve.tolist())) == [position]


@pytest.mark.parametrize("position", [20, 200])
def test_the_dips_of_a_small_batch_do_not_hide_a_spike(position):
    for seed in range(10):
        curve = np.random.default_rng(seed).chisquare(8, len(STEPS)) / 8
        curve[position] = 40
        assert alarms(entries_of(curve.tolist())) == [position]


def test_the_gradient_norm_can_spike_alone():
    entries = entries_of([1.0] * 21, [0.5] * 20 + [40.0])
    assert [spike.cause.code for spike in spikes_in(entries, 20)] == [CauseCode.GRADIENT_SPIKE]


def test_a_negative_loss_can_spike():
    curve = np.random.default_rng(0).normal(-2, 0.05, 40)
    curve[30] = 6
    assert alarms(entries_of(curve.tolist())) == [30]


def test_a_jump_that_stays_is_one_spike():
    assert alarms(entries_of([1.0] * 20 + [9.0] * 20)) == [20]


def test_a_growing_divergence_is_found_early():
    assert alarms(entries_of([1.0] * 30 + [1.4**step for step in range(1, 20)]))[0] <= 33


def test_skipped_and_nonfinite_steps_leave_the_band_alone():
    entries = entries_of([1.0] * 20 + [math.nan, math.inf, 50.0, 50.0])
    entries[22].health.skipped = True
    assert alarms(entries) == [22, 23]
