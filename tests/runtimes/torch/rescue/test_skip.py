import pytest

from tests.runtimes.torch.rescue.jobs import (
    BAD_STEP,
    LOOPS,
    alone,
    assert_identical,
    debugged,
    job,
    saved_by,
    succeeded,
)


def assert_as_if_passed_over(folder, commands, passed_over=(BAD_STEP,), stop="fault", **changes):
    expected, _ = alone(job(folder, passed_over=passed_over, **changes))
    succeeded(path := job(folder, **changes), commands, stop=stop)
    assert_identical(saved_by(path)[0], expected)


@pytest.mark.parametrize("going_on", ["continue", "detach"])
@pytest.mark.parametrize("loop", LOOPS)
def test_skip_leaves_what_a_script_that_passes_over_the_batch_leaves(tmp_path, loop, going_on):
    assert_as_if_passed_over(tmp_path, ["samples", "skip", going_on], **LOOPS[loop])


def test_the_first_step_and_the_last_can_be_skipped(tmp_path):
    damage = "X[0, 0, 1, 1] = X[6, 0, 1, 1] = -1"
    assert_as_if_passed_over(tmp_path, ["skip", "continue"] * 2, (1, 7), damage=damage)


@pytest.mark.parametrize("loop", LOOPS)
def test_two_spikes_in_a_row_are_skipped(tmp_path, loop):
    changes = LOOPS[loop] | {"steps": 24, "damage": "Y[19:21, 0, 2] = 300"}
    assert_as_if_passed_over(tmp_path, ["skip", "continue"] * 2, (20, 21), "spike", **changes)


@pytest.mark.parametrize("before", [["retry"], ["retry", "break tanh", "step 2"], ["reverse_step 3"]])
def test_a_step_can_be_skipped_in_the_middle_of_a_retry(tmp_path, before):
    assert_as_if_passed_over(tmp_path, [*before, "skip", "detach"])


def test_a_skipped_step_cannot_be_run_again(tmp_path):
    records = debugged(job(tmp_path), ["skip", "skip", "retry", "reverse_step", "samples"])
    assert [record["ok"] for record in records] == [True, False, False, False, True]


@pytest.mark.parametrize("command", ["samples", "retry", "skip"])
def test_without_light_the_update_is_made_and_the_refusal_says_what_to_do(tmp_path, command):
    (record,) = debugged(job(tmp_path), [command], light=False)
    assert not record["ok"]
    assert "--light" in str(record)


@pytest.mark.parametrize("command", ["retry", "skip"])
def test_a_fault_born_in_the_update_is_refused_with_the_reason(tmp_path, command):
    update = "optimizer.param_groups[0]['lr'] = float('inf') if step == 3 else 0.01; optimizer.step()"
    (record,) = debugged(job(tmp_path, damage="", update=f"{update}; optimizer.zero_grad()"), [command])
    assert not record["ok"]
    assert "already been applied" in str(record)
