import random
import threading

import pytest

from tfdbg_cli.runtimes.steps.events import (
    Backward,
    GradientsCleared,
    GraphCalled,
    ModuleCall,
    ModuleReturn,
    Opening,
    OptimizerSeen,
    TapeOpened,
    TopLevelOp,
    Update,
    ValueRead,
    VariableWritten,
)
from tfdbg_cli.runtimes.steps.manual import count_steps_in, on_step, step
from tfdbg_cli.runtimes.steps.segmenter import LONGEST_IMPLICIT_RUN, Segmenter


def segment(events):
    """Act as an eager adapter would. Returns each run's kind, step and number of events."""
    holds_gradients, runs, count = False, [], 0
    segmenter = Segmenter(lambda: holds_gradients and not segmenter.has_tape)  # a tape leaves none on the weights
    for event in events:
        if isinstance(event, Opening) and segmenter.ends_run(event):
            runs.append((*segmenter.end_run(), count))
            count = 0
        segmenter.report(event)
        count += 1
        if isinstance(event, Backward | GradientsCleared):
            holds_gradients = isinstance(event, Backward)
    return [*runs, (*segmenter.end_run(), count)]


def positions(events):
    return [(kind, number) for kind, number, _ in segment(events)]


def graph_positions(calls, segmenter=None):
    segmenter, found = segmenter or Segmenter(), []
    for call in calls:
        segmenter.report(call)
        found.append(segmenter.end_run())
    return found


def training(*steps):
    return [("training", number) for number in steps]


def forward(site="train", trains=True, module="model"):
    return [ModuleCall(module, site, False, trains, trains), ModuleReturn(trains)]


BATCH = TopLevelOp("batch", continues_run=False)
STEP = [BATCH, *forward(), Backward(), Update(), GradientsCleared()]
TAPE_STEP = [BATCH, TapeOpened("tape"), Backward(), VariableWritten()]


@pytest.mark.parametrize("one_step", [STEP, TAPE_STEP])
def test_each_step_is_a_run_that_starts_with_its_batch(one_step):
    assert segment(one_step * 3) == [("training", number, len(one_step)) for number in (1, 2, 3)]


def test_each_call_is_an_inference_run_in_a_program_that_does_not_train():
    assert positions(forward(trains=False) * 2) == [("inference", None)] * 2


def test_an_evaluation_has_the_number_of_the_step_that_it_follows():
    evaluate = forward("evaluate", trains=False)
    found = positions([OptimizerSeen(), *evaluate, *evaluate, *STEP[1:], *evaluate])
    assert found == [("evaluation", None), ("evaluation", None), ("training", 1), ("evaluation", 1)]


def test_a_teacher_runs_in_the_step_of_its_student():
    one_step = [BATCH, *forward("teach", trains=False, module="teacher"), *STEP[1:]]
    assert positions([OptimizerSeen(), *one_step * 2]) == training(1, 2)


def test_a_step_that_the_program_drops_after_reading_the_loss_is_a_run():
    assert len(segment([OptimizerSeen(), BATCH, *forward(), ValueRead(), *STEP])) == 2


def test_a_tape_step_with_no_update_still_counts():
    assert positions([*TAPE_STEP, *TAPE_STEP[:-1], *TAPE_STEP]) == training(1, 2, 3)


def test_a_second_tape_joins_the_step_only_before_the_update():
    second = [TapeOpened("second"), Backward()]
    assert len(segment([*TAPE_STEP[:-1], *second, VariableWritten()])) == 1
    assert len(segment([*TAPE_STEP, Backward(), *second])) == 2


def test_a_write_before_any_gradient_is_no_update():
    assert positions([BATCH, VariableWritten()]) == [("inference", None)]


def test_a_loop_that_gives_no_sign_is_cut_by_length():
    assert [count for *_, count in segment([BATCH] * (LONGEST_IMPLICIT_RUN + 1))] == [LONGEST_IMPLICIT_RUN, 1]


def test_a_full_run_is_not_cut_between_its_tape_and_its_update():
    full = TopLevelOp("other", run_is_full=True)
    assert [count for *_, count in segment([*TAPE_STEP[:-1], full, VariableWritten(), full])] == [5, 1]


def test_gradients_from_one_graph_and_an_update_from_another_are_one_step():
    gradient, write = GraphCalled(differentiates=True, leaves_step_open=True), GraphCalled(updates=True)
    found = graph_positions([write, gradient, gradient, write, write, gradient, write])
    assert found == [("inference", None), *training(1, 1, 1), ("evaluation", 1), *training(2, 2)]


def test_a_graph_that_makes_many_updates_follows_its_optimizers_count():
    calls = [GraphCalled(True, True, updates_before=count) for count in (10, 14, 0)]
    assert graph_positions(calls) == training(11, 15, 16)


def test_once_the_program_ends_steps_by_hand_nothing_else_counts_them():
    segmenter, found = Segmenter(), []
    count_steps_in(segmenter)
    for _ in range(3):
        step()
        found += graph_positions([GraphCalled(True, True)] * 2, segmenter)
    assert found == training(2, 2, 3, 3, 4, 4)


def test_step_reaches_only_its_own_thread_and_only_inside_the_block():
    calls = []
    with on_step(lambda: calls.append(threading.current_thread())):
        other = threading.Thread(target=step)
        other.start()
        other.join()
        step()
    step()
    assert calls == [threading.current_thread()]


@pytest.mark.parametrize("seed", range(50))
def test_a_random_training_loop_is_divided_as_it_was_written(seed):
    rng = random.Random(seed)
    resumed_at, micro_batches = rng.choice([0, 0, 700]), rng.randint(1, 3)
    prepare = [TopLevelOp(("prepare", line), continues_run=False) for line in range(rng.randint(0, 3))]
    loss = [TopLevelOp(("loss", line)) for line in range(rng.randint(0, 2))]
    log = rng.choice([[], [TopLevelOp("log"), ValueRead()]])
    one_step = [*[*prepare, *forward(), *loss, Backward()] * micro_batches, Update(), GradientsCleared(), *log]
    evaluate = [*forward("evaluate", trains=False), ValueRead()]
    events, expected = [OptimizerSeen(resumed_at)], []
    for number in range(resumed_at + 1, resumed_at + rng.randint(2, 8)):
        events += one_step
        expected.append(("training", number, len(one_step) + (not expected)))
        events += evaluate * (evaluations := rng.choice([0, 0, 2]))
        expected += [("evaluation", number, len(evaluate))] * evaluations
    found = segment(events)
    assert [run[:2] for run in found] == [run[:2] for run in expected]
    assert found[0] == expected[0]


@pytest.mark.parametrize("seed", range(50))
def test_any_events_give_step_numbers_that_never_fall_or_leave_a_gap(seed):
    rng = random.Random(seed)
    choices = [*STEP, *TAPE_STEP, *forward("evaluate", trains=False), ValueRead(), OptimizerSeen(), TopLevelOp("other")]
    latest = 0
    for kind, number in positions(rng.choices(choices, k=300)):
        if kind == "training":
            assert number in (latest, latest + 1)
            latest = number
        else:  # the latest step may still be waiting for its update
            assert (number or 0) in (latest, latest - 1)
