"""A node has one name, whatever the mode and the step."""

from tests.runtimes.torch.programs import marked_line, runs_of, write
from tests.support import Collector
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.trace.control import Level, Plan


def names_at(path, run):
    return [node.name for node in run.nodes() if node.location().line == marked_line(path)]


def test_a_branch_that_runs_once_does_not_rename_later_ops(tmp_path):
    source = """
        class Model(nn.Linear):
            rates = None
            def forward(self, x):
                if self.rates is None:
                    self.rates = torch.ones(2) / 3
                return super().forward(x).div(self.rates)
        model, x = Model(2, 2), torch.ones(2)
        for step in range(3):
            model(x)
        """
    runs = runs_of(write(tmp_path, source))
    assert [run.executions[-1].node.name for run in runs] == ["model/div_1"] * 3
    assert runs[2].named("model/div") == list(runs[2].executions[-1].outputs)


def test_unwatched_runs_do_not_change_a_name(tmp_path):
    class LastRunOnly(Collector):
        def run_starting(self, run):
            plan = super().run_starting(run)
            return plan if run.number == 3 else Plan()

    source = """
        weight = torch.ones(2, requires_grad=True)
        data = (torch.ones(2) + 1) / 2
        optimizer = torch.optim.SGD([weight], 0.1)
        for step in range(3):
            loss = (weight * data).sum()
            loss = loss / 2  # origin
            optimizer.zero_grad(); loss.backward(); optimizer.step()
        """
    path, late = write(tmp_path, source), LastRunOnly(Plan(Level.VALUES))
    run_script(str(path), [], Attachment(late))
    assert names_at(path, late.runs[-1]) == names_at(path, runs_of(path)[-1]) == ["div_1", "div_1.backward/div"]


def test_an_update_that_is_traced_only_in_part_keeps_its_names(tmp_path):
    source = """
        layer = nn.Linear(2, 2)
        optimizer = torch.optim.Adam([{"params": [layer.weight]}, {"params": [layer.bias], "eps": 0}])
        (layer.weight.sum() + 0 * layer.bias.sum()).backward()
        optimizer.step()
        """
    path = write(tmp_path, source)
    checked, detailed = (
        runs_of(path, Plan(level))[0].executions[-1].node.name for level in (Level.CHECK, Level.VALUES)
    )
    assert checked == detailed == "Adam/addcdiv_1"
