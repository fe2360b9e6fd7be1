import random

import pytest

from tfdbg_cli.analysis.ranks.hangs import find_hang
from tfdbg_cli.core.collective import Collective
from tfdbg_cli.handlers.ranks.screens import hang_lines
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.source import Frame

REDUCE = Collective("all_reduce", group="0", sequence=7, operands="Float[4]", repeats=6)
BARRIER = Collective("barrier", group="0", sequence=7, repeats=1)


def job(*ranks, stalled=10):
    """Each rank is the collective that it waits in, its activity, or the line that it is stuck at."""
    return [
        RankState(
            number,
            len(ranks),
            frame=Frame("train.py", doing) if isinstance(doing, int) else None,
            collective=doing if isinstance(doing, Collective) else None,
            activity=doing if isinstance(doing, Activity) else Activity.RUNNING,
            stalled=stalled,
        )
        for number, doing in enumerate(ranks)
    ]


def blamed(states):
    hang = find_hang(states)
    return hang and ([culprit.rank for culprit in hang.culprits], hang.cause.code)


@pytest.mark.parametrize(
    "odd, code",
    [
        (12, "missed_collective"),
        (Activity.ENDED, "missed_collective"),
        (BARRIER, "mismatched_collective"),
        (Collective("all_reduce", group="0", sequence=7, operands="Float[5]"), "mismatched_collective"),
        (Collective("all_reduce", group="1", sequence=1), "mismatched_collective"),
        (Collective("new_group"), "mismatched_collective"),
    ],
)
def test_the_one_rank_that_differs_is_named_wherever_it_is(odd, code):
    generator = random.Random(0)
    for size in generator.sample(range(3, 300), 10):
        culprit = generator.randrange(size)
        assert blamed(job(*(odd if rank == culprit else REDUCE for rank in range(size)))) == ([culprit], code)


def test_a_rank_that_waits_for_one_that_waits_is_no_culprit():
    first, second = Collective("all_reduce", (0, 1), "1", 3), Collective("all_reduce", (1, 2), "2", 3)
    assert blamed(job(first, second, 12)) == ([2], "missed_collective")
    assert blamed(job(Collective("recv", (1,)), Collective("recv", (2,)), 12)) == ([2], "missed_collective")


def test_a_collective_that_only_one_rank_calls_is_that_ranks_mistake():
    assert blamed(job(BARRIER, *[Activity.ENDED] * 3)) == ([0], "extra_collective")


def test_with_no_majority_both_are_named_and_the_new_call_comes_first():
    hang = find_hang(job(REDUCE, BARRIER))
    assert [culprit.rank for culprit in hang.culprits] == [1, 0]
    assert "either may be" in hang.cause.text


@pytest.mark.parametrize(
    "states",
    [
        job(REDUCE, 12, stalled=1),
        job(REDUCE, REDUCE),
        job(REDUCE, Activity.PAUSED),
        job(REDUCE, Activity.FAILED),
        job(REDUCE, REDUCE, 12)[:2],
        [],
    ],
    ids=["brief", "slow collective", "paused", "crashed", "unreported", "no states"],
)
def test_no_rank_is_blamed_without_grounds(states):
    assert find_hang(states) is None


@pytest.mark.parametrize(
    "states, is_proved, heading",
    [
        (job(REDUCE, REDUCE, BARRIER), True, "Rank 2 went another way"),
        (job(REDUCE, REDUCE, Activity.ENDED), True, "Rank 2 went another way"),
        (job(REDUCE, 12, Activity.ENDED), True, "Rank 2 went another way"),
        (job(REDUCE, REDUCE, 12, stalled=3600), False, "Rank 2 has not arrived yet"),
        (job(REDUCE, 12, 12), False, "Rank 0 is waiting for the others"),
    ],
)
def test_a_rank_that_may_only_be_slow_is_not_called_the_cause(states, is_proved, heading):
    hang = find_hang(states)
    text = " ".join(line.text.strip() for line in hang_lines(hang, Screen(200, 24, False)))
    assert (hang.to_json()["proved"], text.startswith(heading), "slow" in text) == (is_proved, True, not is_proved)
    assert is_proved or f"for at least {states[0].stalled:,} s" in text
