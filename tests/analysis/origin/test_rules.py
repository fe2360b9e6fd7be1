"""Each rule of blame, on a graph small enough to reason about by hand."""

import numpy as np
import pytest
from onnx import TensorProto

from tests.analysis.origin.support import checked
from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import check, debug, run_tfdbg
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.trace.control import Level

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


def test_a_result_that_only_the_real_run_spoiled_is_a_fault_whose_cause_is_not_known(monkeypatch):
    model = dense()
    monkeypatch.setattr(OnnxCall, "run", lambda call: [floats(np.full((2, 3), NAN))])
    finding = why(model)
    assert (finding["verdict"], finding["origin"]["code"]) == ("nonfinite", "not_reproduced")
    assert "replay disagrees" in finding["text"]
    assert "the cause is not known: add_bias_out has NaN in run #1" in finding["origin"]["cause"]


@pytest.mark.parametrize(("dtype", "loud"), [(np.int16, 200), (np.int32, 50_000), (np.int64, 3_100_000_000)])
def test_a_nan_is_followed_back_to_an_integer_that_wrapped_round(dtype, loud):
    nodes = [
        node("Mul", "square", ["x", "x"]),
        node("Cast", "real", ["square_out"], to=TensorProto.FLOAT),
        node("Transpose", "turn", ["real_out"]),
        node("ReduceMean", "power", ["turn_out"], axes=[0]),
        node("Sqrt", "loudness", ["power_out"]),
    ]
    origin = why(build(nodes, {"x": np.array([[1, 2], [loud, loud]], dtype)}))["origin"]
    assert (origin["node"], origin["index"], origin["code"]) == ("square", [1, 0], "integer_wrap")
    assert "loudness makes NaN: square root of a negative number" in origin["cause"]


@pytest.mark.parametrize(("other", "origins"), [(128, [("total", "integer_wrap")]), (0, [])])
def test_a_sum_that_wraps_to_zero_is_no_mask(other, origins):
    nodes = [
        node("Add", "total", ["x", "x"]),
        node("Cast", "real", ["total_out"], to=TensorProto.FLOAT),
        node("Log", "level", ["real_out"]),
    ]
    finding = why(build(nodes, {"x": np.array([other, other], np.uint8)}))
    assert [(origin["node"], origin["code"]) for origin in finding["origins"]] == origins


def test_an_exception_is_followed_back_to_a_nan_that_was_cast_to_an_index():
    nodes = [
        node("Log", "size", ["x"]),
        node("Cast", "bucket", ["size_out"], to=TensorProto.INT64),
        node("Gather", "embed", ["table", "bucket_out"]),
    ]
    model = build(nodes, {"x": floats([3, -4])}, {"table": floats([1, 2])})
    finding = checked(lambda: model.run(model.session))
    assert (finding["verdict"], finding["node"]) == ("error", "size")
    assert "bucket casts the NaN to int64, and with that index embed raises" in finding["cause"]


def test_a_loss_whose_labels_are_all_ignored_says_so():
    loss = node("SoftmaxCrossEntropyLoss", "loss", ["x", "labels"], ignore_index=-1)
    model = build([loss], {"x": floats([[1, 2]]), "labels": np.array([-1])})
    assert "every target is ignored" in why(model)["origin"]["cause"]


RMS_NORM = [
    node("Pow", "square", ["x", "two"]),
    node("ReduceMean", "power", ["square_out"], axes=[-1]),
    node("Add", "guard", ["power_out", "epsilon"]),
    node("Sqrt", "size", ["guard_out"]),
    node("Div", "unit", ["x", "size_out"]),
    node("Mul", "scaled", ["unit_out", "gain"]),
]


@pytest.mark.parametrize("healthy_calls", [0, 3])
def test_a_swallowed_overflow_is_a_fault_under_strict(healthy_calls):
    model = build(
        RMS_NORM, {"x": floats([[1, 2]])}, {"two": floats(2), "epsilon": floats(1e-6), "gain": floats([1, 2])}
    )

    def program():
        session = model.session
        for x in [*[[1, 2]] * healthy_calls, [1e20, 1]]:
            session.run(None, {"x": floats([x])})

    assert checked(program)["verdict"] == "healthy"
    watched = checked(program, level=Level.VALUES)
    assert (watched["verdict"], watched["harmless"]) == ("healthy", []) and "With --strict" in watched["text"]
    finding = checked(program, strict=True)
    assert (finding["node"], finding["code"], finding["run"]) == ("square", "swallowed_overflow", healthy_calls + 1)
    assert "unit gives 0 in place of 1.414" in finding["cause"]


def test_a_clean_replay_points_out_an_op_at_the_edge_of_its_domain(monkeypatch):
    model = build([node("Sub", "gap", ["x", "x"]), node("Sqrt", "root", ["gap_out"])], {"x": floats([1, 2])})
    monkeypatch.setattr(OnnxCall, "run", lambda call: [floats([0, NAN])])
    finding = why(model)
    assert "Look at this op first: it reads 0, at the edge of its domain" in finding["origin"]["cause"]
    assert "Look first at root" in finding["text"] and "--no-optimize" in finding["text"]


def test_a_swallowed_overflow_stops_the_debugger_and_is_explained_from_a_recording(tmp_path):
    weights = {"two": floats(2), "epsilon": floats(1e-6), "gain": floats([1, 2])}
    model = build(RMS_NORM, {"x": floats([[1e20, 1]])}, weights)
    assert "size → unit (Inf becomes a finite number)" in " ".join(why(model, strict=True)["text"].split())
    run_tfdbg("record", "--strict", "-o", tmp_path / "job", *model.save(tmp_path))
    assert check(tmp_path / "job")["origin"]["code"] == "swallowed_overflow"
