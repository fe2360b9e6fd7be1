"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")


def test_the_first_activation_is_blamed_before_the_loss():
    program = """
        import torch
        probabilities = torch.nn.Linear(4, 3)(torch.ones(8, 4)).sigmoid()  # origin
        torch.nn.functional.cross_entropy(probabilities, torch.arange(8) % 3).backward()
    """
    finding = assert_finds(program, "double-activation")
    assert [place.where["line"] for place in finding.places] == [3, 4]
    assert finding.message == "The loss applies softmax to values that sigmoid has already turned into probabilities."


def test_a_hand_written_likelihood_with_no_log_is_a_note():
    program = """
        import torch
        probabilities = torch.nn.Linear(4, 3)(torch.ones(8, 4)).softmax(1)
        (-probabilities[torch.arange(8), torch.arange(8) % 3].mean()).backward()
    """
    assert [note.rule for note in assert_quiet(program).notes] == ["double-activation"]
