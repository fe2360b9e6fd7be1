"""Plants a sample of the mistakes. `python -m benchmarks audit` plants them all."""

import random

import pytest

from tests.analysis.audit.auditing import audit_json
from tests.analysis.audit.mutations.planting import all_programs, complaint

SEED = 0
PLANTS_A_RULE = 3


def sample():
    by_rule = {}
    for program in all_programs():
        for mutation in program.mutations:
            by_rule.setdefault(mutation.rule, []).append((program, mutation))
    chosen = []
    for rule, plants in by_rule.items():
        count = 1 if plants[0][0].ranks > 1 else min(PLANTS_A_RULE, len(plants))  # ranks take seconds to start
        chosen += random.Random(f"{SEED} {rule}").sample(plants, count)
    return chosen


PLANTS = sample()
# A JAX program takes seconds to compile op by op, so only a third of those are tried here.
CORRECT = [
    program
    for program in all_programs()
    if program.framework != "jax" or random.Random(f"{SEED} {program.name}").random() < 1 / 3
]


@pytest.mark.parametrize(
    ("program", "mutation"), PLANTS, ids=[f"{mutation.rule}-in-{program.name}" for program, mutation in PLANTS]
)
def test_a_planted_mistake_is_found_at_its_line_and_nothing_else_is(program, mutation):
    pytest.importorskip(program.framework)
    source = program.source(SEED, mutation)
    assert complaint(audit_json(source, program.ranks), source, mutation) is None


@pytest.mark.parametrize("program", CORRECT, ids=lambda program: program.name)
def test_the_program_is_quiet_before_anything_is_planted(program):
    pytest.importorskip(program.framework)
    answer = audit_json(program.source(SEED), program.ranks)
    assert (answer["verdict"], answer["findings"]) == ("healthy", [])


def test_an_evaluation_in_the_last_steps_run_is_found_every_time():
    """The norm's statistics then hold two batches' means, and the answer must not depend on the order of a set."""
    pytest.importorskip("tensorflow")
    program = next(program for program in all_programs() if program.name == "tensorflow-eager-accumulating")
    mutation = next(mutation for mutation in program.mutations if mutation.rule == "wrong-mode")
    source = program.source(SEED, mutation)
    assert [complaint(audit_json(source), source, mutation) for _ in range(4)] == [None] * 4
