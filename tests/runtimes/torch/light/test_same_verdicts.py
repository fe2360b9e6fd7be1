"""Every fault gets the same verdict and origin with and without light watching."""

import textwrap

import pytest

from tests.runtimes.torch.programs import check, write
from tests.runtimes.torch.test_faults import ERRORS, FAULTS, HEALTHY

SOURCES = {**{name: case[0] for name, case in (FAULTS | ERRORS).items()}, **HEALTHY}
# Set-up is traced in full, so these steps come first, to have the case itself run natively.
EARLIER_STEPS = """
first_model = nn.Linear(2, 2)
first_optimizer = torch.optim.SGD(first_model.parameters(), lr=0.1)
for _ in range(2):
    first_model(torch.ones(1, 2)).sum().backward(); first_optimizer.step(); first_optimizer.zero_grad()
torch.manual_seed(0)
"""
NO_REPLAY = "a transform of torch.func"  # after the first step, what it computes is not on the tape


def answer(path, light):
    _, finding = check(path, light)
    if not finding.origins:
        return finding.verdict, [tensor.name for tensor in finding.untraced]
    origin = finding.origins[0]
    execution, node = origin.execution, origin.execution.node
    return finding.verdict, node.op, node.phase, node.location().line, execution.run_number, execution.step


@pytest.mark.parametrize("case", SOURCES)
def test_case_gets_the_same_answer(case, tmp_path):
    path = write(tmp_path, SOURCES[case])
    assert answer(path, light=True) == answer(path, light=False)


@pytest.mark.parametrize("case", [case for case in SOURCES if case != NO_REPLAY])
def test_case_gets_the_same_answer_later_in_a_job(case, tmp_path):
    path = write(tmp_path, EARLIER_STEPS + textwrap.dedent(SOURCES[case]))
    assert answer(path, light=True) == answer(path, light=False)


def test_fault_that_is_not_on_the_tape_is_still_found(tmp_path):
    _, finding = check(write(tmp_path, EARLIER_STEPS + textwrap.dedent(SOURCES[NO_REPLAY])), light=True)
    assert finding.verdict == "nonfinite"


@pytest.mark.parametrize("steps", [7, 9])
def test_an_overflow_in_adams_state_is_found_though_the_weights_stay_finite(steps, tmp_path):
    source = f"""
        model = nn.Linear(3, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(1, {steps} + 1):
            model(torch.full((2, 3), 1e25 if step == 7 else 1.0)).sum().backward()
            optimizer.step(); optimizer.zero_grad()
    """
    light, full = (answer(write(tmp_path, source), light) for light in (True, False))
    assert (light[0], *light[2:4], light[-1]) == (full[0], *full[2:4], 7) and full[0] == "nonfinite"
