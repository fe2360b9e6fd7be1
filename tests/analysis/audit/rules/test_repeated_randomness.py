"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")

PROGRAM = """
    import torch
    model = torch.nn.Linear(4, 1)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for step in range(6):
        torch.manual_seed({})
        loss = model(torch.randn(8, 4)).square().mean()  # origin
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""


def test_a_generator_that_is_seeded_at_every_step_is_found():
    assert assert_finds(PROGRAM.format(0), "repeated-randomness").evidence.startswith("6 of 6 steps")


def test_data_that_is_made_again_in_each_epoch_is_a_note():
    assert [note.rule for note in assert_quiet(PROGRAM.format("step % 3")).notes] == ["repeated-randomness"]
