"""Each rule of blame, on a graph small enough to reason about by hand."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import debug
from tfdbg_cli.runtimes.onnx.call import OnnxCall

INF, NAN = np.inf, np.nan


def why(model, *commands, **options):
    _, records = debug(model.session, ["run", *(commands or ["why"])], model.run, **options)
    assert records[-1]["ok"], records[-1]["text"]
    return records[-1]["data"] | {"text": records[-1]["text"]}


def blamed(model, *commands, **options):
    return [origin["node"] for origin in why(model, *commands, **options)["origins"]]


@pytest.mark.parametrize(
    ("op", "operands", "words"),
    [
        ("Log", [0], "log of 0"),
        ("Log", [-2], "log of a negative number, -2"),
        ("Sqrt", [-4], "square root of a negative number, -4"),
        ("Div", [0, 0], "0/0"),
        ("Div", [3, 0], "division by 0: 3/0"),
        ("Reciprocal", [0], "division by 0"),
        ("Pow", [-8, 0.5], "a negative number to a fractional power"),
        ("Acos", [1.5], "1.5 is not inside (-1, 1)"),
        ("Selu", [3.3e38], "overflow of float32"),
        ("Exp", [100], "overflow of float32: exp(100)"),
        ("Mul", [1e30, 1e30], "overflow of float32: 1e+60"),
    ],
)
def test_the_cause_is_given_in_plain_words_with_the_element(op, operands, words):
    feed = {f"x{count}": floats([[0.5, 0.5], [operand, 0.5]]) for count, operand in enumerate(operands)}
    finding = why(build([node(op, "culprit", list(feed)), node("Neg", "carrier", ["culprit_out"])], feed))
    assert (finding["origin"]["node"], finding["origin"]["index"]) == ("culprit", [1, 0])
    assert words in finding["text"]
    assert [step["node"] for step in finding["chain"]] == ["culprit", "carrier"]


def test_an_overflow_is_blamed_and_not_the_op_that_turns_it_into_nan():
    nodes = [
        node("Cast", "narrow", ["x"], to=TensorProto.FLOAT16),
        node("Reshape", "store", ["narrow_out", "shape"]),
        node("Cast", "widen", ["store_out"], to=TensorProto.FLOAT),
        node("Sub", "centre", ["widen_out", "widen_out"]),
    ]
    finding = why(build(nodes, {"x": floats([1, 7e4])}, {"shape": [2, 1]}))
    assert [origin["node"] for origin in finding["origins"]] == ["narrow"]
    assert "overflow of float16" in finding["text"]
    assert "centre (Inf becomes NaN)" in finding["text"]


def attention(mask_nodes, feed, weights):
    nodes = [*mask_nodes, node("Add", "masked", ["x", "mask_out"]), node("Softmax", "attend", ["masked_out"])]
    return build(nodes, {"x": floats([[1, 2], [3, 4]]), **feed}, weights)


LOWEST = np.finfo(np.float32).min
MASKS = {
    "stored": lambda keep: ([node("Identity", "mask", ["m"])], {}, {"m": floats(np.where(keep, 0, -INF))}),
    "fed": lambda keep: ([node("Identity", "mask", ["m"])], {"m": floats(np.where(keep, 0, -INF))}, {}),
    "log": lambda keep: ([node("Log", "mask", ["m"])], {"m": floats(keep)}, {}),
    "filled": lambda keep: ([node("Where", "mask", ["m", "a", "b"])], {"m": keep}, {"a": floats(0), "b": floats(-INF)}),
    "lowest twice": lambda keep: ([node("Add", "mask", ["m", "m"])], {"m": floats(np.where(keep, 0, LOWEST))}, {}),
}


@pytest.mark.parametrize("kind", MASKS)
def test_a_mask_is_harmless_until_it_empties_a_row(kind):
    healthy = why(attention(*MASKS[kind](np.array([[True, False], [True, True]]))))
    assert (healthy["verdict"], len(healthy["harmless"])) == ("healthy", 1)

    faulty = why(attention(*MASKS[kind](np.array([[True, False], [False, False]]))))
    assert [(origin["node"], origin["index"]) for origin in faulty["origins"]] == [("attend", [1, 0])]
    assert "a row that is all -inf" in faulty["text"]


def test_a_deliberate_inf_in_a_result_is_no_fault():
    model = build([node("Add", "ban", ["x", "banned"])], {"x": floats([1, 2])}, {"banned": floats([0, -INF])})
    assert why(model)["verdict"] == "healthy"


def test_the_log_of_a_saturated_softmax_is_no_mask():
    nodes = [node("Softmax", "p", ["x"]), node("Log", "log", ["p_out"]), node("Mul", "pick", ["log_out", "labels"])]
    assert blamed(build(nodes, {"x": floats([[500, 0]]), "labels": floats([[1, 0]])})) == ["log"]


@pytest.mark.parametrize("bad", [NAN, INF, -INF])
def test_a_bad_weight_is_named_with_its_index_and_first_reader(bad):
    model = dense()
    model.weights["w2"][3, 1] = bad
    origin = why(build(model.proto.graph.node, model.feed, model.weights))["origin"]
    assert (origin["tensor"], origin["index"], origin["node"]) == ("w2", [3, 1], "project")


def test_a_bad_feed_is_named():
    model = dense()
    model.feed["x"][1, 2] = NAN
    finding = why(model)
    assert [finding["origin"][key] for key in ("tensor", "index", "node")] == ["x", [1, 2], "hidden"]
    assert "a bad feed" in finding["text"]


def two_faults(*tail, weights=None):
    nodes = [node("Sqrt", "first", ["x"]), node("Log", "second", ["y"]), *tail]
    return build(nodes, {"x": floats([[-1, 1], [1, 1]]), "y": floats([[2, 2], [2, -2]])}, weights)


JOIN = node("Concat", "join", ["first_out", "second_out"], axis=0)


def test_independent_origins_are_all_listed_earliest_first():
    assert blamed(two_faults(JOIN)) == ["first", "second"]


@pytest.mark.parametrize(("index", "origins"), [("[0]", ["first"]), ("[3, 1]", ["second"]), ("[1]", [])])
def test_why_of_an_element_follows_that_element_alone(index, origins):
    assert blamed(two_faults(JOIN), f"why join_out{index}") == origins


@pytest.mark.parametrize(
    "between",
    [
        node("Identity", "mix", ["join_out"]),
        node("Softmax", "mix", ["join_out"], axis=1),
        node("ReduceMean", "mix", ["join_out"], axes=[1]),
        node("MatMul", "mix", ["join_out", "w"]),
    ],
    ids=lambda between: between.op_type,
)
def test_a_nan_that_is_sliced_away_is_not_blamed(between):
    model = two_faults(
        JOIN, between, node("Gather", "keep", ["mix_out", "rows"]), weights={"rows": [3], "w": floats(np.ones((2, 3)))}
    )
    finding = why(model)
    assert [origin["node"] for origin in finding["origins"]] == ["second"]


def test_a_nan_that_where_discards_is_not_blamed():
    pick = node("Where", "pick", ["top", "second_out", "first_out"])
    model = two_faults(pick, weights={"top": np.array([[True], [False]])})
    finding = why(model)
    assert (finding["verdict"], [each["node"] for each in finding["harmless"]]) == ("healthy", ["first", "second"])
    assert blamed(model, strict=True) == ["first", "second"]


def test_a_fault_in_a_loop_gives_the_first_bad_iteration():
    finding = why(countdown())
    assert [(each["node"], each["iteration"]) for each in finding["origins"]] == [("sampler/body/root", 5)]
    assert why(countdown(trips=5))["verdict"] == "healthy"


@pytest.mark.parametrize(("patterns", "left"), [(["first"], ["second"]), (["Log"], ["first"]), (["f*", "sec"], [])])
def test_known_findings_can_be_ignored(patterns, left):
    finding = why(two_faults(JOIN), ignore=patterns)
    assert [origin["node"] for origin in finding["origins"]] == left
    assert finding["verdict"] == ("nonfinite" if left else "healthy")


def test_an_overflow_that_only_the_replay_has_is_a_warning_and_no_fault():
    nodes = [
        node("Cast", "narrow", ["x"], to=TensorProto.FLOAT16),
        node("Mul", "square", ["narrow_out", "narrow_out"]),
        node("Sqrt", "root", ["square_out"]),
        node("Cast", "widen", ["root_out"], to=TensorProto.FLOAT),
    ]
    model = build(nodes, {"x": floats([300, 2])})
    assert np.isfinite(model.run(model.session)[0]).all(), "the CPU provider widens float16"
    finding = why(model, strict=True)
    assert finding["verdict"] == "healthy"
    assert "square_out overflows float16" in finding["text"]


def test_the_answer_does_not_depend_on_the_value_budget():
    rng = np.random.default_rng(0)
    x = floats(rng.uniform(1, 2, (40, 40)))
    x[17, 3] = -1
    nodes = [node("Sqrt", "root", ["x"]), node("Transpose", "turn", ["root_out"]), node("Neg", "end", ["turn_out"])]
    origin = why(build(nodes, {"x": x}), budget=0)["origin"]
    assert (origin["node"], origin["index"]) == ("root", [17, 3])


@pytest.mark.parametrize(("target", "origins"), [(0, []), (1, ["loss"])])
def test_a_loss_that_reads_a_masked_target_is_a_fault(target, origins):
    nodes = [
        node("Add", "ban", ["x", "banned"]),
        node("Gather", "pick", ["ban_out", "target"]),
        node("Neg", "loss", ["pick_out"]),
    ]
    assert blamed(build(nodes, {"x": floats([1, 2])}, {"banned": floats([0, -INF]), "target": target})) == origins


def test_an_op_that_raises_on_a_nan_says_where_that_came_from():
    nodes = [node("Sqrt", "root", ["x"]), node("Reshape", "split", ["root_out", "to"])]
    model = build(nodes, {"x": floats([-1, 1])}, {"to": [3]})

    def call(session):
        with pytest.raises(Exception, match="cannot be reshaped"):
            model.run(session)

    _, (record,) = debug(model.session, ["run"], call)
    assert "Its input root_out holds NaN, from root: square root of a negative number" in record["text"]


def test_a_result_that_only_the_real_run_spoiled_is_a_fault_with_no_origin(monkeypatch):
    model = dense()
    monkeypatch.setattr(OnnxCall, "run", lambda call: [floats(np.full((2, 3), NAN))])
    finding = why(model)
    assert (finding["verdict"], finding["origin"]) == ("nonfinite", None)
    assert "replay disagrees" in finding["text"]
