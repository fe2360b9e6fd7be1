"""A runtime that cannot replay, whose faults may begin runs before they show."""

import numpy as np
import pytest

from tests.recording.support import bytes_in, commands_on, finding_in, recorder_for
from tests.support import Collector, debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.runtimes.adapter import Attachment

torch = pytest.importorskip("torch")


def train(observer, steps=8):
    """The third step leaves a NaN in `carried`, which only the seventh uses."""
    from tfdbg_cli.runtimes.torch.adapter import create_decorator

    torch.manual_seed(0)
    model = torch.nn.Linear(6, 6)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with create_decorator(None).install(Attachment(observer)):
        for step in range(steps):
            hidden = model(torch.rand(2, 6))
            if step == 2:
                carried = torch.sqrt(hidden.detach() - 1.7320508)  # a confidential comment
            loss = (hidden + carried if step == 6 else hidden).square().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()


def test_origin_in_a_dropped_run_is_still_named_as_it_is_live(tmp_path):
    train(live := Collector())
    expected = next(finding for finding in map(find_fault, live.runs) if finding.is_fault).to_json()
    train(recorder := recorder_for(tmp_path, keep=1, budget=0))
    recorder.close()
    assert finding_in(tmp_path) == expected
    assert expected["origin"]["op"].endswith("sqrt")
    assert expected["origin"]["run"] not in [run.number for run in open_recording(str(tmp_path)).runs]


def test_later_run_leads_back_through_the_files_of_earlier_ones(tmp_path):
    train(recorder_for(tmp_path))
    recording = open_recording(str(tmp_path))
    last = [run for run in recording.runs if run.results][-1]
    assert last is not recording.first_shown
    assert find_fault(last).to_json()["origin"] == finding_in(tmp_path)["origin"]


def test_source_travels_with_the_recording_unless_withheld(tmp_path):
    train(recorder_for(tmp_path / "with"))
    assert "a confidential comment" in commands_on(tmp_path / "with", f"ps {__file__}")[0]["text"]
    train(recorder_for(tmp_path / "without", source=False, values=False))
    content = bytes_in(tmp_path / "without")
    for secret in (b"confidential", b".py", b"test_training", b"site-packages", b"1.732"):
        assert secret not in content
    assert finding_in(tmp_path / "without")["origin"]["op"].endswith("sqrt")


def test_history_sees_a_gradient_explode_before_it_overflows():
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    x, y, largest = torch.randn(16, 4), torch.randn(16, 1), []

    def train_step(x, rate):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()

    def fit(wrapped):
        for step in range(40):
            wrapped(x, 0.01 if step < 15 else 1e3)
            largest.append(float(np.abs(model.weight.grad.numpy()).max()))

    commands = [
        "watch model.weight.grad",
        "watch model.weight -o DebugNanCount",
        "run -t 40",
        "history model.weight.grad",
        "watch model.wieght",
    ]
    _, (*_, history, misspelt) = debug(train_step, commands, fit)
    assert history["data"]["left_band"][0] == 17 < history["data"]["first_nonfinite"]
    assert [point["value"] for point in history["data"]["points"][:18]] == largest[:18]
    assert "Did you mean model.weight" in misspelt["text"]
