"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")

TABLE = """
    import torch
    class Waves(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("positions", torch.arange({}.0))
        def forward(self):
            return self.positions.sin()  # origin
    Waves().bfloat16()()
"""


def test_a_table_of_positions_that_was_narrowed_with_its_model_is_found():
    evidence = assert_finds(TABLE.format(300), "lossy-cast").evidence
    assert evidence == "22 of 300 consecutive integers change: 299 becomes 300."


def test_positions_that_the_dtype_holds_exactly_are_quiet():
    assert not assert_quiet(TABLE.format(257)).notes
