import pytest

from tests.runtimes.torch.rescue.jobs import (
    BAD_ROW,
    BAD_STEP,
    LOOPS,
    alone,
    assert_identical,
    job,
    saved_by,
    succeeded,
)

DROPOUT = "nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Dropout(0.3), nn.Linear(6, 1))"
MENDED = f"X[{BAD_STEP - 1}, 0, {BAD_ROW}, 2] = 1"
MEND = f"inject log[{BAD_ROW}, 2] 0"


def assert_as_if_mended(folder, commands, **changes):
    expected = alone(job(folder, model=DROPOUT, damage=MENDED, **changes))
    answers = succeeded(path := job(folder, model=DROPOUT, **changes), commands)
    assert_identical(saved_by(path), expected)
    return answers


@pytest.mark.parametrize("going_on", [["detach"], ["delete 1", "continue", "continue"]])
@pytest.mark.parametrize("loop", LOOPS)
def test_the_update_uses_what_the_new_pass_gives(tmp_path, loop, going_on):
    assert_as_if_mended(tmp_path, ["retry", "break log", "continue", MEND, *going_on], **LOOPS[loop])


def test_an_injection_at_the_stop_runs_the_step_again(tmp_path):
    *_, finding = assert_as_if_mended(tmp_path, ["invoke_stepper log", MEND, "continue", "why"])
    assert finding["verdict"] == "healthy"


def test_an_injection_outlasts_going_back_and_a_second_retry(tmp_path):
    commands = [
        "retry",
        "break log",
        "continue",
        MEND,
        "delete 1",
        "step 4",
        "reverse_step 2",
        "step",
        "retry",
        "detach",
    ]
    assert_as_if_mended(tmp_path, commands)


def test_reverse_step_returns_to_the_same_node_and_value(tmp_path):
    commands = ["retry", "step 8", "lsn", "reverse_step 3", "lsn", "step 3", "lsn"]
    _, _, first, _, back, _, again = succeeded(job(tmp_path, model=DROPOUT), commands)
    assert (len(first), back, again) == (8, first[:5], first)


def test_a_retry_with_no_edit_changes_nothing(tmp_path):
    changes = {"model": DROPOUT, "steps": 24, "damage": "Y[19, 0, 2] = 300"}
    expected = alone(job(tmp_path, **changes))
    commands = ["samples", "retry", "step 5", "retry", "continue", "why", "detach"]
    *_, finding, _ = succeeded(path := job(tmp_path, **changes), commands, stop="spike", light=False)
    assert (finding["verdict"], finding["origin"]["code"], finding["origin"]["step"]) == ("spike", "loss_spike", 20)
    assert_identical(saved_by(path), expected)


def test_a_weight_injected_at_the_start_is_used_and_stays(tmp_path):
    changes = {"model": "nn.Sequential(nn.Linear(4, 1))", "steps": 20, "damage": "Y[19, 0, 2] = 300"}
    optimizer = "torch.optim.SGD(model.parameters(), 0)"
    path = job(tmp_path, optimizer=optimizer, **changes)
    succeeded(path, ["retry", "inject 0.bias 1000", "detach"], stop="spike")
    (weights, _, _), losses = saved_by(path)
    assert weights["0.bias"].item() == 1000
    assert losses[-1] > 9e5


def test_a_retry_blames_only_what_went_wrong_in_its_own_pass(tmp_path):
    damage = f"X[{BAD_STEP - 1}, 0, {BAD_ROW}, 2] = -1; Y[{BAD_STEP - 1}, 0, 0] = 3e38"
    path = job(tmp_path, model=DROPOUT, damage=damage, **LOOPS["clipping"])
    *_, finding, _ = succeeded(path, ["retry", "break log", "continue", MEND, "continue", "why", "detach"])
    assert finding["verdict"] == "nonfinite" and "aten.log" not in str(finding)
