"""Statistics and values of torch's tensors."""

from dataclasses import astuple

import numpy as np
import pytest

from tests.runtimes.torch.programs import watched
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")


@pytest.mark.parametrize(("mean", "scale"), [(0, 1), (2, 1), (1e4, 1), (0, 1e-25), (0, 1e25)])
def test_statistics_of_a_large_tensor_are_stable(mean, scale):
    x = torch.randn(300_001) * scale + mean
    function, runs = watched(torch.clone, Plan(Level.STATISTICS))
    function(x)
    stats, exact = runs[0].results[0].stats, x.double()
    assert (stats.min, stats.max) == (x.min(), x.max())
    assert stats.std == pytest.approx(exact.std(correction=0).item(), rel=1e-6, abs=0)
    assert stats.mean == pytest.approx(exact.mean().item(), rel=1e-6, abs=1e-6 * scale)


@pytest.mark.parametrize("dtype", ["float32", "float64", "float16", "bfloat16", "int64", "bool"])
def test_statistics_and_values_match_torchs_own(dtype):
    x = (torch.randn(300, 200) + (1e4 if dtype == "float32" else 0)).to(getattr(torch, dtype))
    function, runs = watched(lambda x: x.clone().t()[::2, 1:])
    expected = function(x).double()
    tensor = runs[0].results[0]
    assert tensor.dtype == dtype
    assert (tensor.value().astype(np.float64) == expected.numpy()).all()
    stats = tensor.statistics()
    found = [stats.min, stats.max, stats.mean, stats.std]
    np.testing.assert_allclose(
        found, [expected.min(), expected.max(), expected.mean(), expected.std(correction=0)], 1e-5, 1e-6
    )


@pytest.mark.parametrize("scale", [1e-28, 1e-20, 1e-5, 1.0])
def test_statistics_of_a_large_tensor_are_right_however_small_its_numbers(scale):
    wrapped, runs = watched(lambda x: x * scale)
    made = wrapped(torch.randn(300_000) ** 2).double()
    stats = runs[0].results[0].stats
    assert (stats.mean, stats.std) == pytest.approx((made.mean().item(), made.std(correction=0).item()), 1e-6, 0)


def test_an_expanded_view_has_the_statistics_of_its_copy():
    import torch

    from tfdbg_cli.runtimes.torch.capture.reader import TorchReader

    view = torch.tensor([[[1.0, 2]], [[torch.inf, 7]], [[3, torch.nan]]]).expand(3, 1 << 16, 2)
    ours, plain = (astuple(TorchReader().measure(each))[:-1] for each in (view, view.contiguous()))
    assert ours == pytest.approx(plain)
