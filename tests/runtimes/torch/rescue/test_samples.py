import numpy as np
import pytest

from tests.runtimes.torch.programs import write
from tests.runtimes.torch.rescue.jobs import BAD_ROW, LOOPS, debugged, job, succeeded


def guilty(samples, field="row"):
    return {sample[field] for sample in samples if sample["part"] > 0.1}


@pytest.mark.parametrize("loop", LOOPS)
def test_the_bad_row_comes_first_though_batch_norm_spreads_its_nan(tmp_path, loop):
    (samples,) = succeeded(job(tmp_path, **LOOPS[loop]), ["samples"])
    assert (samples[0]["row"], samples[0]["micro_batch"], samples[0]["index"]) == (BAD_ROW, 0, None)
    assert [sample["part"] for sample in samples] == [1] + [0] * (8 * LOOPS[loop].get("micro_batches", 1) - 1)


def test_bad_rows_are_found_in_each_micro_batch(tmp_path):
    path = job(tmp_path, micro_batches=3, damage="X[3, 0, 1] = 0; Y[3, 2, 6] = float('inf')")
    (samples,) = succeeded(path, ["samples"])
    assert {(sample["micro_batch"], sample["row"]) for sample in samples if sample["part"]} == {(0, 1), (2, 6)}


def test_rows_are_ranked_by_their_share_of_a_spike(tmp_path):
    path = job(tmp_path, steps=22, damage="Y[19, 0, 6] = 200; Y[19, 0, 0] = 100")
    (samples,) = succeeded(path, ["samples"], stop="spike")
    assert [sample["row"] for sample in samples[:2]] == [6, 0]
    assert [sample["part"] for sample in samples[:3]] == pytest.approx([0.8, 0.2, 0], abs=0.02)


def test_a_finite_row_whose_gradient_is_not_finite_is_found(tmp_path):
    source = """
        model = nn.Linear(4, 3, bias=False)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            x = torch.randn(16, 4)
            x[11] *= step != 2
            model(x).square().sum(1).sqrt().mean().backward()
            optimizer.step(); optimizer.zero_grad()
    """
    (samples,) = succeeded(write(tmp_path, source), ["samples"])
    assert guilty(samples) == {11}
    assert samples[0]["nonfinite"] == []


@pytest.mark.parametrize(
    "loss",
    [
        "model(x).square().mean() * (1 / share).mean()",
        "(1 / share).sum().abs() * model(x).square().mean()",
        "(model(x)[:, 0] - share.log()).square().mean()",
    ],
)
def test_a_row_is_found_in_data_that_the_loss_works_on_first(tmp_path, loss):
    source = f"""
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        X, shares = torch.randn(3, 8, 4), torch.ones(3, 8)
        shares[2, 5] = 0
        for x, share in zip(X, shares):
            ({loss}).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    samples, _, printed = succeeded(write(tmp_path, source), ["samples", f"samples -w {tmp_path}/b.npz", "pt share"])
    assert (guilty(samples), samples[0]["nonfinite"]) == ({5}, [])
    assert np.load(tmp_path / "b.npz")["share"].tolist() == printed["values"] == [1, 1, 1, 1, 1, 0, 1, 1]


def test_rows_on_the_second_axis_are_found(tmp_path):
    source = """
        model = nn.GRU(3, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        X, y = torch.randn(3, 5, 8, 3), torch.randn(8, 1)
        X[2, 1, 6] = float("nan")
        for x in X:
            F.mse_loss(model(x)[0][-1], y).backward()
            optimizer.step(); optimizer.zero_grad()
    """
    (samples,) = succeeded(write(tmp_path, source), ["samples"])
    assert (len(samples), guilty(samples)) == (8, {6})


LOADER_JOB = """
    X, Y = torch.randn(64, 4), torch.randn(64, 1)
    X[41, 0] = float("nan")
    data = [{{"x": x, "y": y, "name": "a"}} for x, y in zip(X, Y)]
    model = nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for count, batch in enumerate(torch.utils.data.DataLoader(data, 8, shuffle=True, {options}), 1):
        x, y = {preparation}
        F.mse_loss(model(x), y).backward()
        if count % {micro_batches} == 0:
            optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.parametrize(
    ("options", "preparation", "micro_batches", "index"),
    [
        ("", 'batch["x"], batch["y"]', 1, 41),
        ("", 'batch["x"], batch["y"]', 4, 41),
        ("num_workers=2", 'batch["x"], batch["y"]', 2, 41),
        ("", '(batch["x"] - 3) / 7, batch["y"] * 2', 2, 41),
        ("", 'batch["x"].flip(0), batch["y"].flip(0)', 1, None),
    ],
)
def test_the_data_set_index_is_given_where_it_is_sure(tmp_path, options, preparation, micro_batches, index):
    source = LOADER_JOB.format(options=options, preparation=preparation, micro_batches=micro_batches)
    (samples,) = succeeded(write(tmp_path, source), ["samples"])
    assert guilty(samples, "index") == {index}
    assert len({sample["index"] for sample in samples}) == (8 * micro_batches if index else 1)


def test_the_batch_is_saved_without_a_pickle(tmp_path):
    commands = [f"samples -w {tmp_path / name}" for name in ("batch.npz", "batch.pt", "missing/batch.npz")]
    assert [record["ok"] for record in debugged(job(tmp_path), commands)] == [True, False, False]
    with np.load(tmp_path / "batch.npz", allow_pickle=False) as saved:
        x, y = saved.values()
    assert (x.shape, y.shape, np.argwhere(np.isnan(x)).tolist()) == ((8, 4), (8, 1), [[BAD_ROW, 2]])
