"""Our figures against each runtime's own."""

import numpy as np
import pytest

from tests.onnx_models import build, floats, node
from tests.profile.test_views import rows
from tests.support import debug

VIEWS = ["profile scope", "profile graph", "profile code", "profile op"]


def slowest(view):
    return max(rows(view["data"]).values(), key=lambda row: row["self_us"])


def test_a_slow_onnx_node_tops_the_views_and_a_convolution_is_counted():
    nodes = [
        node("Relu", "cheap", ["x"]),
        node("Conv", "block/slow", ["cheap_out", "w"]),
        node("ReduceMax", "pool", ["block/slow_out"]),
    ]
    model = build(nodes, {"x": floats(np.ones((1, 64, 66, 66)))}, {"w": floats(np.ones((128, 64, 7, 7)))})
    _, (opened, scope, graph, _, by_op) = debug(model.session, ["run -p", *VIEWS], model.run)
    assert [slowest(view)["name"] for view in (opened, scope, graph, by_op)] == [*["block/slow"] * 3, "Conv"]
    assert (slowest(scope)["flops"], slowest(scope)["params"]) == (2 * 128 * 60 * 60 * 64 * 7 * 7, 128 * 64 * 7 * 7)


def test_a_slow_torch_layer_is_found_by_module_and_line_and_flops_are_torchs():
    torch = pytest.importorskip("torch")
    from torch.utils.flop_counter import FlopCounterMode

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.small, self.slow = torch.nn.Linear(4, 1024), torch.nn.Linear(1024, 2048)

        def forward(self, x):
            x = self.small(x)
            return self.slow(x)

    model, x = Model(), torch.ones(512, 4)
    with FlopCounterMode(display=False) as counter:
        model(x)
    _, (_, scope, graph, code, by_op) = debug(model, ["run -p -t 2", *VIEWS], lambda each: [each(x), each(x)])
    assert "slow/" in slowest(scope)["name"]
    assert slowest(graph)["name"] == slowest(scope)["name"]
    assert slowest(scope)["name"] in slowest(code)["nodes"] + slowest(by_op)["nodes"]
    heaviest = [row for row in rows(code["data"]).values() if row.get("function", "").endswith("Model.forward")]
    assert heaviest[0]["line"] == Model.forward.__code__.co_firstlineno + 2
    assert scope["data"]["flops"] == counter.get_total_flops()
    assert scope["data"]["params"] == sum(each.numel() for each in model.parameters())
