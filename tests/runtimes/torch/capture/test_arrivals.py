"""Data that no traced op wrote is named for where it came from."""

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write

RAW = """
import ctypes
def raw(tensor):
    return np.ctypeslib.as_array((ctypes.c_float * tensor.numel()).from_address(tensor.data_ptr()))
"""
KERNEL = """
class Log(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        out = torch.{allocate}(x){mark}
        with np.errstate(all="ignore"):
            raw(out)[:] = np.log(raw(x))
        return out
"""


def arrival(folder, source):
    path = write(folder, source)
    finding = check(path)[1]
    assert finding.verdict == "nonfinite"
    node = finding.origins[0].tensor.producer.node
    assert node.location().line == marked_line(path)
    return node, finding.origins[0].tensor


@pytest.mark.parametrize("allocate", ["empty_like", "zeros_like"])
@pytest.mark.parametrize("use", ["nn.Linear(4, 4)(y)", "print(y.relu().t().sum().item())", "print(y.tolist())"])
def test_a_foreign_kernel_is_named_by_its_call(allocate, use, tmp_path):
    kernel = KERNEL.format(allocate=allocate, mark="  # origin")
    node, _ = arrival(tmp_path, f"{RAW}{kernel}y = Log.apply(torch.rand(3, 4) - np.random.rand() - 1)\n{use}")
    assert node.attributes == {"arrives_from": "kernel", "call": "Log.forward"}


def test_a_foreign_kernel_that_passes_a_nan_on_is_not_blamed(tmp_path):
    kernel = KERNEL.format(allocate="empty_like", mark="")
    node, _ = arrival(tmp_path, f"{RAW}{kernel}x = (torch.rand(4) - 2).sqrt()  # origin\nprint(Log.apply(x).sum())")
    assert node.op == "aten.sqrt"


def test_a_foreign_write_in_place_is_seen_in_the_result(tmp_path):
    node, _ = arrival(tmp_path, f"{RAW}x = torch.rand(4) * 2  # origin\nraw(x)[1] = np.nan\nprint(x.tolist())")
    assert node.attributes == {"arrives_from": "kernel"}


def test_a_weight_from_a_checkpoint_is_named_by_its_key(tmp_path):
    source = f"""
        bias = torch.from_numpy(np.float32([0, np.nan]))
        torch.save({{"model": {{"weight": torch.ones(2, 2), "bias": bias}}}}, r"{tmp_path}/saved.pt")
        saved = torch.load(r"{tmp_path}/saved.pt")  # origin
        layer = nn.Linear(2, 2)
        layer.load_state_dict(saved["model"])
        layer(torch.ones(1, 2))
        """
    node, tensor = arrival(tmp_path, source)
    assert node.attributes == {"arrives_from": "checkpoint", "file": f"{tmp_path}/saved.pt", "key": "model.bias"}
    assert tensor.name == "layer.bias"


def test_an_optimizers_state_from_a_checkpoint_is_named_by_its_key(tmp_path):
    source = """
        layer = nn.Linear(2, 1, bias=False)
        optimizer = torch.optim.Adam(layer.parameters())
        moment = torch.from_numpy(np.float32([[np.nan, 1]]))
        state = {0: {"step": torch.tensor(3.0), "exp_avg": moment, "exp_avg_sq": torch.ones(1, 2)}}
        optimizer.load_state_dict({**optimizer.state_dict(), "state": state})  # origin
        layer(torch.ones(1, 2)).sum().backward()
        optimizer.step()
        """
    node, tensor = arrival(tmp_path, source)
    assert (node.attributes["key"], tensor.name) == ("state.0.exp_avg", "layer.weight.exp_avg")


def test_a_workers_batch_is_named_by_its_rows(tmp_path):
    source = """
        data = np.ones((12, 2), "float32")
        data[6, 1] = np.nan
        layer = nn.Linear(2, 1)
        for batch in torch.utils.data.DataLoader([{"x": row} for row in data], 4, num_workers=1):  # origin
            layer(batch["x"] * 2)
        """
    node, _ = arrival(tmp_path, source)
    assert node.attributes == {"arrives_from": "loader", "key": "batch.x", "rows": [2]}


def test_a_learning_rate_that_is_nan_is_on_the_optimizers_nodes(tmp_path):
    source = """
        layer = nn.Linear(2, 1)
        optimizer = torch.optim.SGD(layer.parameters(), 0.1)
        for rate in (0.1, float("nan")):
            optimizer.param_groups[0]["lr"] = rate
            layer(torch.ones(1, 2)).sum().backward()
            optimizer.step()
        """
    execution = check(write(tmp_path, source))[1].origins[0].execution
    assert (execution.step, execution.node.attributes["nonfinite_settings"]) == (2, {"lr": "nan"})


def test_a_loaded_nan_that_reaches_no_result_is_no_fault(tmp_path):
    source = """
        class Model(nn.Linear):
            def forward(self, x):
                return super().forward(x) + self.known.nan_to_num()
        model = Model(2, 2)
        model.register_buffer("known", torch.zeros(2))
        model.load_state_dict({"known": torch.from_numpy(np.float32([1, np.nan]))}, strict=False)
        model(torch.ones(2))
        """
    assert check(write(tmp_path, source))[1].verdict == "healthy"


def test_initialising_new_memory_is_no_foreign_write(tmp_path):
    (run,) = runs_of(write(tmp_path, "x = torch.empty(4)\nnn.init.normal_(x)\nprint(x.exp())"))
    assert not [node for node in run.nodes() if "arrives_from" in node.attributes]
