"""Our figures against each runtime's own."""

import numpy as np
import pytest

from tests.handlers.profile.test_views import data, rows
from tests.onnx_models import build, floats, node
from tests.support import debug
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.shell.dispatcher import Shell

VIEWS = ["profile scope", "profile graph", "profile code", "profile op"]


def slowest(view):
    found = [view["data"]]
    for row in found:
        found += row["children"]
    return max(found, key=lambda row: row["self_us"])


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
    assert [row["file"] for row in code["data"]["children"]] == [__file__]
    assert code["text"].partition("Slowest:")[2].split()[0] == f"test_real_profiles.py:{heaviest[0]['line']}"
    assert scope["data"]["flops"] == counter.get_total_flops()
    assert scope["data"]["params"] == sum(each.numel() for each in model.parameters())


def test_a_torch_weights_transpose_takes_no_room_at_the_peak():
    torch = pytest.importorskip("torch")
    _, (_, peak) = debug(torch.nn.Linear(512, 64), ["run -p", "profile memory"], lambda each: each(torch.ones(2, 512)))
    assert peak["data"]["bytes"] == 2 * 64 * 4


X, SMALL, LARGE = (floats(np.ones(shape)) for shape in ((256, 2), (2, 512), (512, 512)))


def layers(scope, matmul):
    def model(x, weights):
        with scope("small"):
            x = matmul(x, weights["small"])
        with scope("slow"):
            return matmul(x, weights["large"])

    return model


def in_jax():
    jax = pytest.importorskip("jax")
    function = jax.jit(layers(jax.named_scope, jax.numpy.matmul))
    return function, lambda each: each(X, {"small": SMALL, "large": LARGE}), None


def in_tensorflow():
    tf = pytest.importorskip("tensorflow")
    model, weights = layers(tf.name_scope, tf.matmul), {"small": tf.Variable(SMALL), "large": tf.Variable(LARGE)}
    return tf.function(lambda x: model(x, weights), autograph=False), lambda each: each(X), None


def in_tvm():
    tvm = pytest.importorskip("tvm")
    from tvm.relax.frontend.onnx import from_onnx

    nodes = [node("MatMul", "small/product", ["x", "a"]), node("MatMul", "slow/product", ["small/product_out", "b"])]
    proto = build(nodes, {"x": X}, {"a": SMALL, "b": LARGE}).proto
    machine = tvm.relax.VirtualMachine(tvm.compile(from_onnx(proto, {"x": list(X.shape)}), "llvm"), tvm.cpu())
    return machine, lambda each: each["main"](tvm.runtime.tensor(X)), proto


@pytest.mark.parametrize("program", [in_jax, in_tensorflow, in_tvm])
def test_a_slow_layer_tops_every_view_and_is_kept_in_a_recording(program, tmp_path):
    target, call, _onnx_model = program()  # wrap finds TVM's node names among its caller's variables
    commands = ["run -p -t 3", *VIEWS, "list_profile", f"save {tmp_path / 'saved'}"]
    _, (_, scope, graph, code, by_op, flat, _) = debug(target, commands, lambda each: [call(each) for _ in range(3)])
    top = flat["data"][0]
    assert top["name"].startswith("slow/") and top["flops"] == 2 * 256 * 512 * 512
    assert slowest(scope)["name"] == slowest(graph)["name"] == top["name"]
    assert top["name"] in slowest(code)["nodes"] and top["name"] in slowest(by_op)["nodes"]
    assert scope["data"]["params"] == SMALL.size + LARGE.size

    recording = open_recording(str(tmp_path / "saved"))
    reopened = data(Shell(Debugger.of_runs(recording.runs, recording.first_shown), all_commands()), "profile")
    figures = ("total_us", "flops", "params", "bytes")
    assert [reopened[each] for each in figures] == pytest.approx([scope["data"][each] for each in figures])
