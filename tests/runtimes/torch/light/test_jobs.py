"""Whole jobs under light watching: what they compute, how their runs are numbered, and what a replay leaves behind."""

import textwrap

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tests.support import Collector
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")

CHECK = Plan(Level.CHECK)
REPLAY_ALL = Plan(Level.CHECK, suspects=lambda run: True)
MODEL = """
import random
random.seed(0); np.random.seed(0)
class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Dropout(0.5), nn.Linear(8, 1))
        self.calls, self.history, self.seen = 0, [], torch.zeros(())
    def forward(self, x):
        self.calls += 1
        self.history.append(self.calls)
        self.seen += len(x)
        return self.layers(x + random.random() + np.random.rand()) * (1 + 1 / self.calls)
model = Net()
optimizer = torch.optim.AdamW(model.parameters(), 1e-2)
total, noise = torch.zeros(()), torch.Generator().manual_seed(1)
def loss_of_batch():
    x = torch.randn(8, 4) + torch.rand(4, generator=noise)
    loss = F.mse_loss(model(x), x.sum(1, keepdim=True))
    total.add_(loss.detach())
    return loss
"""
SAVE = """
draws = [random.random(), np.random.rand(), torch.rand(()).item(), torch.rand((), generator=noise).item()]
state = [model.state_dict(), optimizer.state_dict()["state"], model.calls, model.history, model.seen, total, draws]
torch.save(state, __file__ + ".pt")
"""
LOOPS = {
    "plain": """
        for step in range(4):
            optimizer.zero_grad(); loss_of_batch().backward(); optimizer.step()
        """,
    "accumulation and clipping": """
        for step in range(12):
            (loss_of_batch() / 3).backward()
            if step % 3 == 2:
                nn.utils.clip_grad_norm_(model.parameters(), 0.1)
                optimizer.step(); model.zero_grad(set_to_none=False)
        """,
    "a loss scaler": """
        scaler = torch.amp.GradScaler("cpu", init_scale=4.0)
        for step in range(4):
            with torch.autocast("cpu", dtype=torch.bfloat16):
                loss = loss_of_batch()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            nn.utils.clip_grad_norm_(model.parameters(), 0.1)
            scaler.step(optimizer); scaler.update(); optimizer.zero_grad()
        """,
    "an update written by hand": """
        for step in range(4):
            loss_of_batch().backward()
            for weight in model.parameters():
                weight.data.add_(weight.grad.data, alpha=-0.01)
                weight.grad.zero_()
        """,
    "a closure": """
        def closure():
            optimizer.zero_grad(); loss = loss_of_batch(); loss.backward()
            return loss
        for step in range(4):
            optimizer.step(closure)
        """,
    "evaluation between epochs": """
        for epoch in range(2):
            model.train()
            for step in range(2):
                loss = loss_of_batch(); optimizer.zero_grad(); loss.backward(); optimizer.step()
            model.eval()
            with torch.no_grad():
                print([loss_of_batch().item() for _ in range(2)])
        """,
}


def job(folder, loop):
    return write(folder, MODEL + textwrap.dedent(loop) + SAVE)


def plain_state(path):
    exec(compile(path.read_text(), path, "exec"), {"__file__": str(path)})
    return torch.load(f"{path}.pt")


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("plan", [CHECK, REPLAY_ALL], ids=["healthy", "every step replayed"])
def test_job_ends_bit_identical_to_a_plain_one(loop, plan, tmp_path):
    path = job(tmp_path, LOOPS[loop])
    expected = plain_state(path)
    runs = runs_of(path, plan, light=True)
    torch.testing.assert_close(torch.load(f"{path}.pt"), expected, rtol=0, atol=0)
    training = [run for run in runs if run.kind == "training"]
    assert [(run.light, run.replayed, run.disagreement) for run in training] == [(True, plan is REPLAY_ALL, None)] * 4


@pytest.mark.parametrize("loop", LOOPS)
def test_runs_have_the_numbers_kinds_steps_and_health_of_the_full_mode(loop, tmp_path):
    path = job(tmp_path, LOOPS[loop])
    light, full = runs_of(path, CHECK, light=True), runs_of(path, CHECK)
    assert [(run.number, run.kind, run.step, run.label) for run in light] == [
        (run.number, run.kind, run.step, run.label) for run in full
    ]
    for ours, theirs in zip(light, full, strict=True):
        if ours.kind == "training":
            assert ours.health.grad_norm == pytest.approx(theirs.health.grad_norm, rel=1e-5)
            assert ours.health.loss == pytest.approx(theirs.health.loss, rel=1e-5)


def test_step_is_traced_in_full_when_the_observer_asks_and_later_ones_are_light_again(tmp_path):
    class Asking(Collector):
        def run_starting(self, run):
            super().run_starting(run)
            return Plan(Level.VALUES) if run.number in (2, 3) else CHECK

    path, observer = job(tmp_path, LOOPS["plain"]), Asking()
    expected = plain_state(path)
    assert run_script(str(path), [], Attachment(observer, light=True)).exception is None
    torch.testing.assert_close(torch.load(f"{path}.pt"), expected, rtol=0, atol=0)
    assert [run.light for run in observer.runs] == [True, False, False, True]
    full = runs_of(path, Plan(Level.VALUES))
    for ours, theirs in zip(observer.runs[1:3], full[1:3], strict=True):
        forward = [[e.node.name for e in run.executions if e.node.name.startswith("model/")] for run in (ours, theirs)]
        assert forward[0] == forward[1]
        assert {"randn", "mse_loss"} <= {execution.node.name for execution in ours.executions}


def test_tape_keeps_no_activation_alive(tmp_path):
    source = """
        import weakref
        model = nn.Sequential(nn.Linear(4, 8), nn.Tanh())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(4):
            hidden = model(torch.randn(2, 4))
            scaled = hidden * 2
            references = [weakref.ref(hidden), weakref.ref(scaled)]
            scaled.square().sum().backward()
            del hidden, scaled
            assert [reference() for reference in references] == [None, None]
            if step % 2:
                optimizer.step(); optimizer.zero_grad()
        """
    assert len(runs_of(write(tmp_path, source), CHECK, light=True)) == 2


def test_replay_that_differs_says_so_and_the_fault_is_still_named(tmp_path):
    source = """
        factors = iter([1.0, 1.0, float("nan"), 1.0])
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x) * next(factors)
        model = Net(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(3):
            optimizer.zero_grad(); loss = model(torch.ones(3, 2)).sum(); loss.backward(); optimizer.step()
        """
    run, finding = check(write(tmp_path, source), light=True)
    assert (finding.verdict, run.step, finding.origins) == ("nonfinite", 3, [])
    assert [tensor.name for tensor in finding.untraced] == ["model/output.sum", "loss"]
    assert "differs from the real step" in run.disagreement


def test_steps_after_one_that_cannot_be_replayed_are_traced_in_full(tmp_path):
    source = """
        model = nn.Linear(2, 1)
        for step in range(10):
            x = torch.full((3, 2), -1.0 if step in (1, 2) else 1.0)
            with torch.no_grad():
                model(torch.func.vmap(torch.sqrt)(x))
        """
    runs = runs_of(write(tmp_path, source), CHECK, light=True)
    assert [run.watched and not run.light for run in runs] == [False] * 2 + [True] * 5 + [False] * 3
    assert any("was not replayed" in notice for notice in runs[1].notices)
    assert runs[1].results[0].is_nonfinite()


def test_nan_in_a_batch_is_replayed_and_is_no_fault_if_the_model_drops_it(tmp_path):
    source = """
        class Net(nn.Linear):
            def forward(self, batch):
                return super().forward(batch["x"][:, 1:])
        model, data = Net(2, 1), np.ones((4, 5, 3), "float32")
        data[2, 0, 0] = np.nan
        for x in data:
            model({"x": torch.from_numpy(x)}).sum().backward(); model.zero_grad()
        """
    path = write(tmp_path, source)
    assert [run.replayed for run in runs_of(path, CHECK, light=True)] == [False, False, True, False]
    assert check(path, light=True)[1].verdict == "healthy"


def test_update_is_replayed_from_weights_that_are_strided_or_have_moved(tmp_path):
    source = """
        model = nn.Conv2d(3, 4, 2).to(memory_format=torch.channels_last)
        optimizer = torch.optim.RMSprop(model.parameters(), alpha=0, eps=0)
        for step in range(4):
            if step == 2:
                model.bias.data = model.bias.data + 1
            optimizer.zero_grad(); model(torch.ones(1, 3, 4, 4) * (step < 3)).sum().backward(); optimizer.step()
        """
    run, finding = check(write(tmp_path, source), light=True)
    assert (run.step, run.replayed, run.disagreement) == (4, True, None)
    assert finding.origins[0].cause.code == "zero_over_zero"


def test_mask_in_every_output_is_replayed_only_now_and_then(tmp_path):
    source = """
        class Net(nn.Linear):
            def forward(self, x):
                return super().forward(x).masked_fill(torch.tensor([True, False]), -float("inf"))
        model = Net(2, 2)
        with torch.no_grad():
            for step in range(20):
                model(torch.ones(2))
        """
    path = write(tmp_path, source)
    assert [run.number for run in runs_of(path, CHECK, light=True) if run.replayed] == [1, 2, 4, 8, 16]
    assert check(path, light=True)[1].verdict == "healthy"


def test_optimizer_that_raises_does_not_end_the_watch(tmp_path):
    source = """
        model = nn.Embedding(3, 2, sparse=True)
        optimizer = torch.optim.Adam(model.parameters())
        model(torch.tensor([1])).sum().backward()
        try:
            optimizer.step()
        except RuntimeError:
            optimizer.zero_grad()
        (model(torch.tensor([1])) * 0).log().sum().backward()  # origin
        """
    path = write(tmp_path, source)
    assert check(path, light=True)[1].origins[0].execution.node.location().line == marked_line(path)


@pytest.mark.parametrize(
    "compiled", ["model = torch.compile(model, **how)", "model.compile(**how)", "run = torch.compile(run, **how)"]
)
@pytest.mark.parametrize("graph_break", [False, True])
def test_compiled_code_really_runs_with_the_same_graphs(compiled, graph_break, tmp_path):
    source = f"""
        torch._dynamo.reset()
        graphs, calls = [], []
        def backend(graph, inputs):
            graphs.append(len(graph.graph.nodes))
            return lambda *args: (calls.append(1), graph(*args))[1]
        class Block(nn.Linear):
            def forward(self, x):
                x = super().forward(x)
                if {graph_break}:
                    torch._dynamo.graph_break()
                return x.tanh()
        class Net(nn.Module):
            def __init__(self):
                super().__init__()
                self.first, self.norm = Block(4, 4), nn.BatchNorm1d(4)
            def forward(self, x):
                return self.norm(self.first(x))
        model = Net()
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        def run(x):
            return model(x).square().mean()
        how = dict(backend=backend, fullgraph=not {graph_break})
        {compiled}
        for step in range(4):
            optimizer.zero_grad(); run(torch.randn(8, 4)).backward(); optimizer.step()
        torch.save([graphs, calls, model.state_dict()], __file__ + ".pt")
        """
    path = write(tmp_path, source)
    expected = plain_state(path)
    runs = runs_of(path, CHECK, light=True)
    torch.testing.assert_close(torch.load(f"{path}.pt"), expected, rtol=0, atol=0)
    assert [(run.kind, run.step, run.light) for run in runs] == [("training", step, True) for step in (1, 2, 3, 4)]
    runs_of(path, REPLAY_ALL, light=True)
    torch.testing.assert_close(torch.load(f"{path}.pt")[2], expected[2], rtol=0, atol=0)


@pytest.mark.parametrize("whole_step", [False, True])
def test_fault_in_compiled_code_is_found(whole_step, tmp_path):
    source = f"""
        torch._dynamo.reset()
        model = nn.Linear(4, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        @torch.compile(backend="aot_eager")
        def run(x):
            loss = model(x.log()).mean()  # origin
            if {whole_step}:
                optimizer.zero_grad(); loss.backward(); optimizer.step()
            return loss
        for step in range(4):
            loss = run(torch.rand(8, 4) - float(step == 2))
            if not {whole_step}:
                optimizer.zero_grad(); loss.backward(); optimizer.step()
        """
    path = write(tmp_path, source)
    run, finding = check(path, light=True)
    assert (finding.verdict, run.step) == ("nonfinite", 3)
    if not whole_step:
        assert finding.origins[0].execution.node.location().line == marked_line(path)


def test_update_that_is_checked_after_its_run_was_reported_keeps_its_line_and_step(tmp_path):
    source = """
        x = (torch.zeros(2, 2) / 0).nan_to_num()  # a harmless NaN of the set-up, for which the first step is replayed
        model = nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters(), eps=0)
        for step in range(3):
            optimizer.zero_grad(); model(x).sum().backward()
            optimizer.step()  # origin
        """
    path = write(tmp_path, source)
    run, finding = check(path, light=True)
    execution = finding.origins[0].execution
    assert (run.step, execution.step, execution.node.location().line) == (2, 1, marked_line(path))
