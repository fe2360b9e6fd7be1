import math

import ml_dtypes
import numpy as np
import pytest

from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import measure
from tfdbg_cli.trace.store import ValueStore
from tfdbg_cli.trace.values import as_value

FLOATS = [np.float16, np.float32, np.float64, ml_dtypes.bfloat16, ml_dtypes.float8_e5m2]


@pytest.mark.parametrize("seed", range(60))
def test_statistics_agree_with_float64_numpy(seed):
    rng = np.random.default_rng(seed)
    size = int(rng.choice([1, 7, 1000, 32768, 100_001]))
    data = rng.normal(rng.choice([0, 3, 1000]), rng.choice([0.01, 1, 50]), size)
    for bad in (np.nan, np.inf, -np.inf):
        data[rng.integers(size, size=rng.integers(3) * (size > 7))] = bad
    value = data.astype(FLOATS[seed % len(FLOATS)])
    exact = value.astype(np.float64)
    finite = exact[np.isfinite(exact)]

    stats = measure(value)

    assert (stats.nan, stats.posinf, stats.neginf) == tuple(
        test(exact).sum() for test in (np.isnan, np.isposinf, np.isneginf)
    )
    assert (stats.min, stats.max) == (finite.min(), finite.max())
    assert stats.mean == pytest.approx(finite.mean(), rel=1e-10, abs=1e-12)
    assert stats.std == pytest.approx(finite.std(), rel=1e-9, abs=1e-12)
    assert stats.first_nonfinite == next(iter(np.flatnonzero(~np.isfinite(exact))), None)


@pytest.mark.parametrize("size", [1, 1025, 32768, 100_001])
@pytest.mark.parametrize(("mean", "spread"), [(0, 1), (1, 0.05), (1000, 0.01), (0.1, 0), (0, 1e37), (0, 1e-42)])
def test_finite_float32_is_measured_as_exactly_as_in_float64(size, mean, spread):
    value = np.random.default_rng(size).normal(mean, spread, size).astype(np.float32)
    exact, stats = value.astype(np.float64), measure(value)
    assert (stats.min, stats.max, stats.finite) == (exact.min(), exact.max(), True)
    assert stats.mean == pytest.approx(exact.mean(), rel=1e-10, abs=0)
    assert stats.std == pytest.approx(exact.std(), rel=1e-10, abs=1e-16 * mean)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
@pytest.mark.parametrize("place", [0, 40_000, 70_000])
def test_one_bad_float32_is_found_wherever_it_lies(bad, place):
    value = np.linspace(-1, 1, 70_001, dtype=np.float32)
    value[place] = bad
    assert (measure(value).first_nonfinite, measure(value).max <= 1) == (place, True)


@pytest.mark.parametrize("scale", [1e300, 1e-300])
def test_doubles_whose_squares_leave_the_range_keep_their_spread(scale):
    stats = measure(np.array([1.0, 2.0, 3.0]) * scale)
    assert (stats.mean / scale, stats.std / scale) == pytest.approx((2, math.sqrt(2 / 3)))


def test_large_integers_keep_their_exact_extremes():
    stats = measure(np.array([2**63 - 1, 2**63 - 2]))
    assert (stats.min, stats.max) == (2**63 - 2, 2**63 - 1)


@pytest.mark.parametrize("value", [np.zeros((0, 3)), np.array(["a"], object), np.array([np.nan]), as_value([])])
def test_a_value_with_no_finite_number_has_no_range(value):
    assert measure(value).min is None


def test_other_kinds_of_value_are_measured_as_numbers():
    assert measure(np.array([True, False])).mean == 0.5
    assert measure(np.array([3 + 4j])).max == 5
    assert measure(np.array([-8, 7], ml_dtypes.int4)).min == -8
    assert measure(as_value([np.ones(2), np.array([np.nan])])).nan == 1


def test_the_store_drops_the_oldest_values_first():
    store = ValueStore(budget=2 * 8000)
    tensors = [Tensor.of(str(count), np.zeros(1000)) for count in range(3)]
    for tensor in tensors:
        store.keep(tensor, tensor.cached_value)
    assert [tensor.cached_value is not None for tensor in tensors] == [False, True, True]
