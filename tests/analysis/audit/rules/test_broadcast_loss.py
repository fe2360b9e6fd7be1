"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")

PROGRAM = """
    import torch
    out, y = torch.nn.Linear(4, 1)(torch.randn(8, 4)), torch.randn(8)
    (({} - out) ** 2).mean().backward()  # origin
"""


def test_the_evidence_tells_the_predictions_from_the_targets():
    evidence = assert_finds(PROGRAM.format("y"), "broadcast-loss").evidence
    assert evidence.startswith("Predictions of shape (8, 1) and targets of shape (8,) are both expanded to (8, 8)")


def test_an_axis_that_was_added_on_purpose_makes_it_a_note():
    assert [note.rule for note in assert_quiet(PROGRAM.format("y[None]")).notes] == ["broadcast-loss"]
