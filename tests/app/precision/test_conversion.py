"""`tfdbg precision`. Every error is measured here again, with ONNX Runtime alone."""

import json

import numpy as np
import onnx
import onnxruntime
import pytest

from tests.onnx_models import build, countdown, floats, node
from tfdbg_cli import precision
from tfdbg_cli.app.cli import main

WIDTH = 96


def stack(outlier_in=None, last=()):
    """Four layers. One may get a huge unit that the next ignores, which int8 cannot hold beside the others."""
    rng, nodes, weights, source = np.random.default_rng(0), [], {}, "x"
    for layer in range(4):
        weight = floats(rng.normal(size=(WIDTH, WIDTH)) / WIDTH**0.5)
        weight[:, 0] *= 300 if layer == outlier_in else 1
        weight[0] *= layer - 1 != outlier_in
        weights[f"w{layer}"] = weight
        nodes.append(node("MatMul", f"layer{layer}", [source, f"w{layer}"]))
        source = f"layer{layer}_out"
    return build([*nodes, *last], feeds(1)[0], {**weights, "large": floats(300)})


def feeds(count, seed=1):
    rng = np.random.default_rng(seed)
    return [{"x": floats(rng.normal(size=(4, WIDTH)))} for _ in range(count)]


def unseen_error(model, path):
    written, errors = onnxruntime.InferenceSession(path), []
    for feed in feeds(5, seed=2):
        expected, actual = model.session.run(None, feed)[0], written.run(None, feed)[0]
        errors.append(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return max(errors)


@pytest.fixture
def tfdbg(tmp_path, capfd):
    """Runs the command on a model and a folder of feeds. Gives its status, and its JSON or else its error."""

    def run(dtype, model, goal, *flags, output="out.onnx"):
        onnx.save(model.proto, tmp_path / "model.onnx")
        (tmp_path / "feeds").mkdir(exist_ok=True)
        for number, feed in enumerate(feeds(9)):
            np.savez(tmp_path / f"feeds/{number}.npz", **feed)
        words = [dtype, tmp_path / "model.onnx", "--feed", tmp_path / "feeds", "--max-error", goal, *flags]
        status = main(["precision", *map(str, words), "-o", str(tmp_path / output), "--json"])
        out, err = capfd.readouterr()
        return status, json.loads(out) if status < 2 else err

    return run


@pytest.mark.parametrize(("dtype", "goal", "most_size"), [("float16", 0.01, 0.55), ("int8", 0.08, 0.35)])
def test_a_plain_model_is_converted_whole(dtype, goal, most_size, tfdbg, tmp_path):
    status, answer = tfdbg(dtype, stack(), goal)
    assert (status, answer["verdict"], answer["keep"]) == (0, "met", [])
    assert answer["held_out"]["count"] >= 3 and answer["seconds"] > 0
    assert (tmp_path / "out.onnx").stat().st_size == answer["size"] < most_size * answer["original_size"]
    assert unseen_error(stack(), tmp_path / "out.onnx") < goal


@pytest.mark.parametrize("outlier_in", [0, 2])
def test_int8_keeps_only_the_layer_that_reads_an_outlier(outlier_in, tfdbg, tmp_path):
    status, answer = tfdbg("int8", stack(outlier_in), "8%")
    assert status == 0 and set(answer["keep"]) <= {f"layer{outlier_in + 1}"}
    assert answer["size"] < 0.55 * answer["original_size"]
    assert unseen_error(stack(outlier_in), tmp_path / "out.onnx") < 0.08


def test_float16_keeps_an_overflow_that_the_cpu_would_hide(tfdbg, tmp_path):
    """x / sqrt(mean(x * x)) as in T5, on values whose squares are too large for float16."""
    norm = [
        node("Mul", "scale", ["layer3_out", "large"]),
        node("Mul", "square", ["scale_out", "scale_out"]),
        node("ReduceMean", "mean", ["square_out"], axes=[-1]),
        node("Sqrt", "root", ["mean_out"]),
        node("Div", "divide", ["scale_out", "root_out"]),
    ]
    status, answer = tfdbg("float16", stack(last=norm), 0.01)
    assert status == 0 and "square" in answer["keep"] and answer["size"] < 0.55 * answer["original_size"]
    assert main(["check", str(tmp_path / "out.onnx"), "--feed", str(tmp_path / "feeds"), "--true-float16"]) == 0


def test_a_goal_that_is_missed_writes_nothing_and_says_how_near_it_came(tfdbg, tmp_path):
    (tmp_path / "out.onnx").write_text("the model of last week")
    status, answer = tfdbg("int8", stack(), 1e-6)
    assert (status, answer["verdict"], answer["output"]) == (1, "missed", None) and 1e-6 < answer["error"] < 0.1
    assert (tmp_path / "out.onnx").read_text() == "the model of last week"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["feeds", "model.onnx", "out.onnx"]


@pytest.mark.parametrize("output", ["model.onnx", "feeds/../model.onnx", "feeds/3.npz"])
def test_an_input_is_never_overwritten(output, tfdbg, tmp_path):
    status, message = tfdbg("int8", stack(), 0.1, output=output)
    assert status == 2 and "would overwrite the input" in message
    assert onnx.load(tmp_path / "model.onnx") == stack().proto


@pytest.mark.parametrize(
    ("goal", "words"), [("5", "give 5% or 0.05"), ("much", "not an error"), ("nan", "not an error")]
)
def test_a_goal_that_makes_no_sense_is_refused(goal, words, tfdbg):
    status, message = tfdbg("int8", stack(), goal)
    assert status == 2 and words in message


def test_the_users_error_function_and_kept_nodes_are_honoured(tfdbg, tmp_path):
    (tmp_path / "judge.py").write_text("def worst(a, b):\n    return abs(a['layer3_out'] - b['layer3_out']).max()\n")
    (tmp_path / "keep.json").write_text('["layer1"]')
    flags = ["--error", f"{tmp_path}/judge.py:worst", "--keep", tmp_path / "keep.json"]
    status, answer = tfdbg("int8", stack(), 2, *flags)
    assert (status, answer["keep"]) == (0, ["layer1"]) and 0 < answer["error"] < 2


def test_python_takes_a_generator_and_a_model_in_memory(tmp_path):
    converted = precision("int8", stack().proto, iter(feeds(6)), max_error=0.1, output=tmp_path / "out.onnx")
    assert converted.verdict == "met" and "held-out" in str(converted)
    assert unseen_error(stack(), tmp_path / "out.onnx") < 0.1


def test_a_loop_is_converted_with_its_body(tmp_path):
    model = countdown(trips=3)
    converted = precision("float16", model.proto, [model.feed] * 3, max_error=0.01, output=tmp_path / "out.onnx")
    assert converted.verdict == "met", converted.text
    written = onnxruntime.InferenceSession(tmp_path / "out.onnx")
    for actual, expected in zip(model.run(written), model.run(model.session), strict=True):
        np.testing.assert_allclose(actual, expected, rtol=0.01)


@pytest.mark.parametrize("seed", range(8))
def test_any_choice_of_kept_nodes_gives_a_float16_model_that_loads(seed, tmp_path):
    rng, nodes, made = np.random.default_rng(seed), [], ["layer2_out", "layer3_out", "x"]
    for number, op in enumerate(rng.choice(["Add", "Mul", "Tanh", "Relu", "Softmax", "Identity"], 10).tolist()):
        nodes.append(node(op, f"n{number}", rng.choice(made, 2 if op in ("Add", "Mul") else 1).tolist()))
        made.append(f"n{number}_out")
    model = stack(last=[*nodes, node("Sum", "total", made)])
    keep = [each.name for each in model.proto.graph.node[1:] if rng.random() < 0.4]
    converted = precision("float16", model.proto, feeds(4), max_error=0.02, output=tmp_path / "out.onnx", keep=keep)
    assert converted.verdict == "met" and set(converted.json["keep"]) <= set(keep), converted.text
    assert unseen_error(model, tmp_path / "out.onnx") < 0.02


@pytest.mark.parametrize("keep", [[], ["second"]])
def test_convolutions_with_biases_are_quantised_statically(keep, tmp_path):
    rng, nodes, weights, source = np.random.default_rng(0), [], {}, "x"
    for name in ("first", "second", "third", "fourth"):
        weights[f"{name}.weight"] = floats(rng.normal(size=(24, 24, 3, 3)) / 10)
        weights[f"{name}.bias"] = floats(rng.normal(size=24))
        nodes.append(node("Conv", name, [source, f"{name}.weight", f"{name}.bias"]))
        nodes.append(node("Relu", f"{name}_relu", [f"{name}_out"]))
        source = f"{name}_relu_out"
    images = [{"x": floats(rng.normal(size=(1, 24, 12, 12)))} for _ in range(9)]
    model = build(nodes, images[0], weights)
    converted = precision("int8", model.proto, images, max_error=0.1, output=tmp_path / "out.onnx", keep=keep)
    assert converted.verdict == "met" and converted.json["scheme"].startswith("static"), converted.text
    assert converted.json["size"] < (0.55 if keep else 0.35) * converted.json["original_size"]
    assert not any(trial["failure"] for trial in converted.json["trials"])
