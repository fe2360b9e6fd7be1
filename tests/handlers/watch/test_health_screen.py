"""`health`, `history` and the user's variable names, on real PyTorch jobs."""

from pathlib import Path

import pytest

from tests.recording.support import commands_on, recorder_for
from tests.support import debug
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.runs import as_runs, counterpart_in, pairs_by_step
from tfdbg_cli.runtimes.adapter import Attachment

torch = pytest.importorskip("torch")


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = torch.nn.Linear(6, 8), torch.nn.Linear(8, 1)

    def forward(self, x):
        hidden = torch.relu(self.first(x))
        return self.second(hidden)


def train(folder, steps, scale=1.0, spike_at=None, resume=None):
    """Record a job that accumulates, clips and evaluates. Returns what it measured itself, and its last state."""
    from tfdbg_cli.runtimes.torch.adapter import create_decorator

    torch.manual_seed(0)
    model, batches = Net(), torch.rand(max(steps) + 1, 2, 16, 6)
    with torch.no_grad():
        model.first.bias.copy_(torch.tensor([-99.0] * 2 + [5.0] * 6))
    optimizer = torch.optim.Adam(model.parameters(), lr=0.001)
    if resume:
        model.load_state_dict(resume[0])
        optimizer.load_state_dict(resume[1])
    scaler = torch.amp.GradScaler("cpu", init_scale=scale, enabled=scale != 1)
    recorder, truth = recorder_for(folder), {}
    with create_decorator(None).install(Attachment(recorder)):
        for step in steps:
            before, total = model.second.weight.tolist(), 0
            for half in range(2):
                prediction = model(batches[step, half] * (300 if step == spike_at else 1))
                loss = (prediction - 9).square().mean() / 2
                scaler.scale(loss).backward()
                total += loss.item()
            scaler.unscale_(optimizer)
            own = model.second.weight.grad.norm().item()
            norm = torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item()
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
            truth[step] = {"loss": total, "norm": norm, "own": own, "ends": (before, model.second.weight.tolist())}
            if step % 3 == 0:
                with torch.no_grad():
                    truth[step]["eval"] = torch.nn.functional.mse_loss(model(batches[0, 0]), torch.ones(16, 1)).item()
    recorder.close()
    return truth, (model.state_dict(), optimizer.state_dict())


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    folder = tmp_path_factory.mktemp("job") / "recording"
    return folder, train(folder, range(1, 11), scale=1024.0, spike_at=8)[0]


def test_figures_are_those_of_the_program_before_clipping_and_unscaled(job):
    folder, truth = job
    data = commands_on(folder, "health --step 7")[0]["data"]
    assert [entry["step"] for entry in data["steps"]] == list(truth)
    assert [entry["loss"] for entry in data["steps"]] == pytest.approx([own["loss"] for own in truth.values()])
    assert [entry["grad_norm"] for entry in data["steps"]] == pytest.approx([own["norm"] for own in truth.values()])
    assert {entry["lr"] for entry in data["steps"]} == {0.001}
    assert {entry["step"]: entry["loss"] for entry in data["evaluation"]} == {n: truth[n]["eval"] for n in (3, 6, 9)}
    weights = {weight["name"]: weight for weight in data["weights"]}
    before, after = map(torch.tensor, truth[7]["ends"])
    assert weights["second.weight"]["grad_norm"] == pytest.approx(truth[7]["own"])
    assert weights["second.weight"]["weight_norm"] == pytest.approx(before.norm().item())
    assert weights["second.weight"]["update_ratio"] == pytest.approx(((after - before).norm() / before.norm()).item())
    assert weights["first.weight"]["dead_units"] == 0.25


def test_wrapped_module_gets_its_figures_from_the_backward_pass_after_each_call():
    torch.manual_seed(0)
    model, norms = Net(), []
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

    def loop(wrapped):
        for _ in range(4):
            for _ in range(2):
                wrapped(torch.rand(4, 6)).square().mean().backward()
            norms.append(torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01).item())
            optimizer.step()
            optimizer.zero_grad()

    _, records = debug(model, [*["run"] * 7, "health --step 2"], loop)
    data = records[-1]["data"]
    assert [entry["grad_norm"] for entry in data["steps"]] == pytest.approx(norms[:3])
    assert {entry["lr"] for entry in data["steps"]} == {0.05}
    assert all(weight["update_ratio"] > 0 for weight in data["weights"])


def test_spike_and_its_weights_are_marked(job):
    [answer] = commands_on(job[0], "health --step 8")
    assert [entry["step"] for entry in answer["data"]["steps"] if entry["spike"]] == [8]
    assert "Spike at step 8" in answer["text"]
    assert "grad jumped" in answer["text"]
    assert "~ Sampled at step 8" in answer["text"]


def test_history_counts_in_steps_and_keeps_evaluation_apart(job):
    folder, truth = job
    loss, evaluated, hidden = commands_on(folder, "history loss", "history -e loss", "history hidden")
    assert [point["value"] for point in loss["data"]["points"]] == pytest.approx(
        [own["loss"] for own in truth.values()]
    )
    assert "step 8 (run #10)" in loss["text"]
    assert [point["step"] for point in evaluated["data"]["points"]] == [3, 6, 9]
    assert [point["step"] for point in hidden["data"]["points"]] == list(truth)


def test_variables_of_the_loop_and_of_the_model_resolve(job):
    _, loss, prediction, hidden, typo = commands_on(
        job[0], "runs 2", "pt loss", "pt prediction[:2]", "pt hidden", "pt predicton"
    )
    assert loss["data"]["shape"] == []
    assert prediction["ok"]
    assert "relu" in hidden["data"]["name"]
    assert "Did you mean prediction" in typo["text"]


def test_resumed_job_is_aligned_with_the_original_by_step(job, tmp_path):
    _, state = train(tmp_path / "start", range(1, 5))
    train(tmp_path / "resumed", range(5, 8), resume=state)
    original, resumed = (as_runs(open_recording(str(folder)).runs) for folder in (job[0], tmp_path / "resumed"))
    pairs = [(original[a], resumed[b]) for a, b in pairs_by_step(original, resumed)]
    assert [(a.number, b.number, b.step) for a, b in pairs] == [(6, 1, 5), (7, 2, 6), (8, 3, 6), (9, 4, 7)]
    assert all(counterpart_in(original, b) is a for a, b in pairs)


def test_released_recording_shows_what_its_statistics_give_and_says_what_is_missing():
    [answer] = commands_on(Path(__file__).parents[2] / "recording" / "version_1" / "job", "health")
    assert [entry["step"] for entry in answer["data"]["steps"]] == [1, 2, 3]
    assert answer["data"]["steps"][0]["grad_norm"] > 0
    assert answer["data"]["steps"][0]["lr"] is None
    assert "learning rate, update ratios and dead units are missing" in " ".join(answer["data"]["notes"])
