import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import debug


def session(model, *commands):
    (result, *_), records = debug(model.session, commands, model.run)
    for record in records:
        assert record["ok"], record["text"]
    return result, records


def places(model, *commands):
    """Where each command that moved left the stepper; None at the end of the run."""
    _, records = session(model, *commands)
    moves = [record["data"] for record in records if not record["command"].startswith(("break", "delete"))]
    return [
        (data["node"] + ("" if data["iteration"] is None else f"@{data['iteration']}"))
        if isinstance(data, dict) and "node" in data
        else None
        for data in moves
    ]


def scoped():
    names = ["start", "a/one", "a/inner/two", "a/inner/three", "a/four", "b/five", "end"]
    inputs = ["x", *(name + "_out" for name in names)]
    return build([node("Neg", name, [source]) for name, source in zip(names, inputs, strict=False)], {"x": floats([1])})


def test_step_stops_just_after_each_node_and_then_at_the_end():
    assert places(dense(), "step", "s 2", "st", "step") == ["hidden", "project", "add_bias", None]


def test_step_enters_a_loop_and_shows_the_iteration():
    assert places(countdown(), "step 4", "step 4") == ["sampler/body/root@0", "sampler/body/root@1"]


def test_next_steps_over_a_loop_or_a_scope():
    assert places(countdown(3), "next", "next", "next") == ["prepare", "sampler", "decode"]
    assert places(scoped(), "step 2", "next", "next") == ["a/one", "a/four", "end"]


def test_finish_leaves_the_scope_or_body():
    assert places(scoped(), "step 3", "finish", "finish") == ["a/inner/two", "a/four", "b/five"]
    assert places(countdown(3), "step 3", "finish")[1] == "sampler"


@pytest.mark.parametrize(
    ("where", "stop"),
    [
        ("decode", "decode"),
        ("prepare_out", "prepare"),
        ("Sqrt", "sampler/body/root@0"),
        ("*/gath*", "sampler/body/gather@0"),
        ("^dec.de$", "decode"),
        ("root if iteration == 3", "sampler/body/root@3"),
        ("if nan", "sampler/body/root@5"),
        ("Sub if max < 0.5", "sampler/body/lower@2"),
        ("if (value < 0).any()", "sampler/body/lower@5"),
    ],
)
def test_a_breakpoint_stops_where_it_says(where, stop):
    assert places(countdown(), f"break {where}", "continue") == [stop]


def test_a_deleted_breakpoint_no_longer_stops():
    commands = ["break Sqrt", "break decode", "continue", "delete 1", "continue"]
    assert places(countdown(3), *commands) == ["sampler/body/root@0", "decode"]


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("break rellu", "Did you mean relu"),
        ("break if maxx > 1", "Did you mean max"),
        ("break if", "not a condition"),
        ("delete 3", "No breakpoint 3"),
        ("step 0", "1 or more"),
        ("reverse_step", "No node has run"),
        ("inject relu_out 0", "no value yet"),
        ("inject x np.zeros(3)", "does not broadcast"),
        ("inject x 'text'", "cannot become float32"),
        ("inject x 1j", "cannot become float32"),
        ("inject x missing.npy", "missing.npy"),
        ("inject --undo", "Nothing was injected"),
    ],
)
def test_a_mistake_is_explained_and_changes_nothing(command, words):
    model = dense()
    result, (record,) = debug(model.session, [command], model.run)
    assert not record["ok"]
    assert words in record["text"]
    assert_array_equal(result, model.run(model.session))


def test_an_injected_value_reaches_the_caller():
    model = dense()
    result, _ = session(model, "break relu", "continue", "inject relu_out 0", "continue")
    assert_array_equal(result, np.broadcast_to(model.weights["bias"], (2, 3)))


def expected(model, **changed):
    values = {**model.feed, **model.weights, **changed}
    return np.maximum(values["x"] @ values["w1"], 0) @ values["w2"] + values["bias"]


@pytest.mark.parametrize("before", [[], ["step"], ["step 3"], ["run"]], ids=["start", "first", "later", "end"])
@pytest.mark.parametrize("after", [["continue"], ["step", "step"], ["run -n"], []], ids=str)
def test_a_weight_can_be_changed_at_any_stop_and_what_follows_is_recomputed(before, after):
    model = dense()
    changed = model.weights["w1"].copy()
    changed[:, -2:] *= -3
    result, _ = session(model, *before, "inject w1[:, -2:] `w1`[:, -2:] * -3", *after)
    assert_allclose(result, expected(model, w1=changed), rtol=1e-5)


def test_a_feed_can_come_from_a_file_and_the_callers_array_is_left_alone(tmp_path):
    model = dense()
    original = model.feed["x"].copy()
    np.save(tmp_path / "my rows.npy", np.ones((5, 4)))
    result, _ = session(model, f"inject x '{tmp_path}/my rows.npy'", "run")
    assert_allclose(result, expected(model, x=np.ones((5, 4))), rtol=1e-5)
    assert_array_equal(model.feed["x"], original)


def test_an_edit_marks_its_readers_stale_until_they_are_redone():
    _, records = session(dense(), "step 3", "inject hidden_out 1", "lsn", "step", "lsn")
    assert [records[2]["text"].count(word) for word in ("injected", "stale")] == [1, 2]
    assert records[3]["data"]["node"] == "add_bias"
    assert [records[4]["text"].count(word) for word in ("injected", "stale")] == [1, 0]


@pytest.mark.parametrize("between", [[], ["step"], ["continue"], ["reverse_step"]], ids=str)
def test_undo_gives_the_program_its_own_result_again(between):
    model = dense()
    result, _ = session(model, "step 2", "inject relu_out 9", *between, "inject --undo", "continue")
    assert_array_equal(result, model.run(model.session)[0])


def test_an_edit_lasts_for_one_run():
    model = dense()
    results, _ = debug(
        model.session, ["inject bias 100", "run", "run"], lambda wrapped: [model.run(wrapped), model.run(wrapped)]
    )
    assert results[0][0].min() > 50
    assert_array_equal(results[1], model.run(model.session))


def test_an_edit_in_a_loop_holds_for_its_iteration():
    result, _ = session(countdown(6), "break if nan", "continue", "inject sampler/body/root_out 0", "continue")
    assert_allclose(result, countdown(5).run(countdown(5).session)[0], rtol=1e-6)


def test_reverse_step_goes_back_even_from_the_end_and_into_a_loop():
    assert places(dense(), "step 3", "rs", "step", "run", "rs", "rs 9", "step") == [
        *("project", "relu", "project", None, "add_bias", None, "hidden")
    ]
    assert places(countdown(3), "continue sampler", "rs 2", "step")[1:] == [
        "sampler/body/root@2",
        "sampler/body/gather@2",
    ]


def test_an_edit_made_after_going_back_reaches_the_caller():
    model = dense()
    result, _ = session(model, "run", "invoke_stepper relu", "inject relu_out 0", "detach")
    assert_array_equal(result[0], model.weights["bias"])


def test_going_back_does_not_draw_random_numbers_again():
    nodes = [node("RandomNormalLike", "noise", ["x"]), node("Neg", "negate", ["noise_out"])]
    _, records = session(
        build(nodes, {"x": floats([0, 0])}), "step 2", "pt negate_out", "rs 2", "step 2", "pt negate_out"
    )
    assert records[1]["data"] == records[4]["data"]


def test_a_node_that_raises_stops_there_and_can_be_repaired():
    model = build(
        [node("Neg", "first", ["x"]), node("Reshape", "split", ["first_out", "to"])],
        {"x": floats([1, 2, 3])},
        {"to": [2, 2]},
    )
    result, records = session(model, "step 9", "inject to [3, 1]", "step", "continue")
    assert (records[0]["data"]["node"], records[0]["data"]["inputs"]) == ("split", ["first_out", "to"])
    assert "cannot be reshaped" in records[0]["data"]["error"]
    assert (records[2]["data"]["node"], records[2]["data"]["error"]) == ("split", None)
    assert result.tolist() == [[-1], [-2], [-3]]


def test_why_in_the_stepper_explains_the_current_node():
    _, records = session(countdown(), "break gather if nan", "continue", "why")
    assert records[2]["data"]["origin"]["node"] == "sampler/body/root"
