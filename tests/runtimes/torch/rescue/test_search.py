import math
import random

import pytest

pytest.importorskip("torch")

from tfdbg_cli.runtimes.torch.rescue.search import NO_CLEAN_ROWS, ONLY_TOGETHER, Outcome, search_fault, search_spike


def drive(search, loss_of):
    trials = 0
    try:
        rows = next(search)
        while True:
            trials += 1
            rows = search.send(Outcome(loss_of(rows), 1.0))
    except StopIteration as end:
        return end.value, trials


@pytest.mark.parametrize("seed", range(30))
def test_exactly_the_guilty_rows_are_found_in_few_trials(seed):
    chance = random.Random(seed)
    size = chance.randint(2, 300)
    guilty = set(chance.sample(range(size), chance.randint(1, min(size - 1, 5))))
    suspects = {row for row in range(size) if chance.random() < 0.02} if seed % 2 else set()
    parts, trials = drive(search_fault(size, suspects), lambda rows: math.nan if guilty & set(rows) else 1.0)
    assert (set(parts.by_row), parts.note) == (guilty, None)
    assert trials <= 4 * len(guilty) * (1 + math.log2(size))


def test_no_row_is_blamed_for_a_fault_that_every_batch_has():
    parts, _ = drive(search_fault(16, set()), lambda rows: math.nan)
    assert (parts.by_row, parts.note) == ({}, NO_CLEAN_ROWS)


def test_no_row_is_blamed_for_a_fault_that_takes_two():
    parts, _ = drive(search_fault(16, set()), lambda rows: math.nan if {9, 14} <= set(rows) else 1.0)
    assert (parts.by_row, parts.note) == ({}, ONLY_TOGETHER)


@pytest.mark.parametrize("size", [2, 7, 128, 1000])
def test_a_spike_is_shared_out_by_what_each_row_adds(size):
    losses = [1.0] * size
    losses[0] = 500.0
    parts, trials = drive(
        search_spike(size, sum(losses), lambda outcome: outcome.loss), lambda rows: sum(losses[row] for row in rows)
    )
    assert parts.by_row == {row: 499.0 if row == 0 else 0.0 for row in range(size)}
    assert 0 not in parts.estimated
    assert trials < 170
