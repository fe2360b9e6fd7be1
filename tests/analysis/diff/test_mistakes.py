"""The usual mistakes of a port or an export, each named by its cause."""

import copy
import io
import re

import numpy as np
import pytest

import tfdbg_cli
from tests.onnx_models import build, dense, floats, node
from tfdbg_cli.handlers.explain.diff_screen import percent

torch = pytest.importorskip("torch")
nn = torch.nn
pytestmark = pytest.mark.filterwarnings("ignore")


def exported(module, x, **options):
    file = io.BytesIO()
    axes = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch"}}}
    torch.onnx.export(module, (x,), file, dynamo=False, **axes, **options)
    return file.getvalue()


def line_of(origin):
    with open(origin["file"]) as file:
        return file.readlines()[origin["line"] - 1]


def mlp(middle, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(16, 16), middle, nn.Linear(16, 4)).eval()


X = torch.randn(8, 16, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize("middle", [nn.Dropout(0.5), nn.BatchNorm1d(16)], ids=["dropout", "batch norm"])
def test_training_mode(middle):
    model = mlp(middle)
    training = {"training": torch.onnx.TrainingMode.TRAINING, "do_constant_folding": False}
    for sides in (
        (model, exported(copy.deepcopy(model), X, **training)),
        (copy.deepcopy(model).train(), exported(model, X)),
        (model, copy.deepcopy(model).train()),
        (copy.deepcopy(model).train(), model),
    ):
        found = tfdbg_cli.diff(*sides, X)
        assert found.origin["code"] == "training_mode" and "training mode" in found.text, found.text
    assert tfdbg_cli.diff(model, exported(model, X), X).verdict == "same"


class Branch(nn.Sequential):
    def forward(self, x):
        h = self[0](x)
        if x.shape[0] > 4:
            h = h * 0.5
        return self[2](self[1](h))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.Tanh()], ids=["relu", "tanh"])
@pytest.mark.parametrize("seed", range(8))
def test_a_branch_that_the_export_lost_or_kept(seed, activation):
    model = Branch(*mlp(activation, seed))
    found = tfdbg_cli.diff(model, exported(model, X[:4]), X)
    assert "Only A runs this" in found.text and "h * 0.5" in line_of(found.origin), found.text
    found = tfdbg_cli.diff(model, exported(model, X), X[:4])
    assert "Only B runs this" in found.text and found.origin["op"] == "Mul", found.text


def test_a_transposed_weight_is_named_with_the_line_of_the_side_that_has_one():
    model = mlp(nn.ReLU())
    ported = copy.deepcopy(model)
    ported[0].weight.data = model[0].weight.data.T.contiguous()
    for x in (X, X.reshape(2, 4, 16)):
        for other in (ported, exported(ported, x)):
            found = tfdbg_cli.diff(lambda x: model(x), other, x)
            assert "B's weight is A's, transposed" in found.text, found.text
            assert found.origin["code"] == "transposed_weight" and found.origin["line"]


class SpeltOutGelu(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.7978845608 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize("approximate", [nn.GELU("tanh"), SpeltOutGelu()], ids=["fused", "spelt out"])
def test_tanh_gelu(approximate):
    exact, model = mlp(nn.GELU()), mlp(approximate)
    exports = [exported(model, X, opset_version=version) for version in (17, 20)]
    spelt_out = exported(exact, X, opset_version=17)
    for sides in ((exact, model), (model, exact), (exact, exports[0]), (exact, exports[1]), (spelt_out, exports[0])):
        found = tfdbg_cli.diff(*sides, X)
        assert found.origin["code"] == "tanh_gelu" and "tanh GELU" in found.text, found.text


def test_an_epsilon_is_noted_within_tolerance():
    model = mlp(nn.LayerNorm(16, eps=1e-5))
    found = tfdbg_cli.diff(model, exported(mlp(nn.LayerNorm(16, eps=1e-6)), X), X * 10)
    assert found.verdict == "same" and "is 1e-05 in A, and 1e-06 in B" in found.text
    assert "epsilon" not in tfdbg_cli.diff(model, exported(model, X), X).text


def trainer(mistake):
    torch.manual_seed(0)
    body, head = nn.Linear(16, 4), nn.Linear(4, 1)
    body.requires_grad_(mistake != "frozen")
    optimizer = torch.optim.AdamW([*(() if mistake == "left out" else body.parameters()), *head.parameters()])

    def step(x):
        hidden = body(x).tanh()
        if mistake == "detach":
            hidden = hidden.detach()
        loss = head(hidden).square().mean()
        if mistake not in ("inference", "no backward"):
            loss.backward()
        if mistake not in ("inference", "no step"):
            optimizer.step()
        return loss

    return step


@pytest.mark.parametrize(
    ("mistake", "code", "line"),
    [
        ("detach", "missing_gradient", "hidden.detach()"),
        ("frozen", "missing_gradient", "body(x)"),
        ("no backward", "missing_gradient", "body(x)"),
        ("left out", "missing_update", "optimizer.step()"),
        ("no step", "missing_update", "optimizer.step()"),
    ],
)
def test_a_gradient_or_an_update_that_one_side_lacks(mistake, code, line):
    for sides in ((None, mistake), (mistake, None)):
        found = tfdbg_cli.diff(*map(trainer, sides), X)
        assert found.origin["code"] == code and line in line_of(found.origin), found.text


def test_training_against_inference_is_a_note():
    assert tfdbg_cli.diff(trainer(None), trainer(None), X).text.startswith("A and B are the same")
    found = tfdbg_cli.diff(trainer(None), trainer("inference"), X)
    assert found.verdict == "same" and found.text.startswith("Not compared") and found.json["unseen"], found.text


def test_a_large_integer_that_is_off_by_one():
    feed = {"x": np.array([10**6])}
    first, second = (build([node("Add", "count", ["x", "step"])], feed, {"step": step}).proto for step in (1, 2))
    assert tfdbg_cli.diff(first, second, feed).origin["node"] == "count"


@pytest.mark.parametrize("seed", range(12))
def test_the_text_the_table_and_the_json_agree(seed):
    rng, model = np.random.default_rng(seed), dense()
    weights = {name: value.copy() for name, value in model.weights.items()}
    weights["w1"][:, rng.integers(5)] *= rng.uniform(1.1, 2)
    weights["w2"][:, rng.integers(3)] += rng.uniform(0.1, 0.5)
    feed = {"x": floats(rng.normal(size=(16, 4)))}
    found = tfdbg_cli.diff(model.proto, build(model.proto.graph.node, feed, weights).proto, feed)
    text, origin = " ".join(found.text.split()), found.origin
    assert f"It adds an error of {percent(origin['added'])}" in text
    assert re.search(r"worst element.*? is \[(.*?)\]", text)[1] == ",".join(map(str, origin["index"]))
    rows = {words[0]: words for line in found.text.splitlines() if len(words := line.split()) > 3}
    for ranked in found.json["ranked"]:
        if ranked["node"] in rows:
            figures = [word.lstrip("~") for word in rows[ranked["node"]][2:]]
            assert figures == [percent(ranked[name]) for name in ("added", "inherited", "effect")]
    assert rows["add_bias_out"][2] == percent(found.json["results"][0]["relative"])
