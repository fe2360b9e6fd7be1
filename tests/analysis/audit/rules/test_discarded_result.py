"""The look-alikes, and the same mistake in other forms, are in `mutations/flow.py`."""

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

pytest.importorskip("torch")

PROGRAM = """
    import torch
    model = torch.nn.Linear(4, 3)
    out = model(torch.randn(8, 4))
    with torch.no_grad():
        {}  # origin
    out.sum().item()
"""


@pytest.mark.parametrize("line", ["out.mul(2)", "out * 2", "out.half()", "out.unsqueeze(0)"])
def test_a_dropped_edit_is_found(line):
    assert_finds(PROGRAM.format(line), "discarded-result")


@pytest.mark.parametrize(
    "line", ["out.mul_(2)", "out.unsqueeze_(0)", "out.clone()", "model.double()", "[].append(-out)"]
)
def test_a_call_that_has_its_effect_is_quiet(line):
    assert_quiet(PROGRAM.format(line))


def test_a_layer_whose_output_is_dropped_inside_a_model_is_found():
    program = """
        import torch
        class Model(torch.nn.Module):
            def __init__(self):
                super().__init__()
                self.layer, self.activation = torch.nn.Linear(4, 4), torch.nn.ReLU()
            def forward(self, x):
                hidden = self.layer(x)
                self.activation(hidden)  # origin
                return self.layer(hidden)
        Model()(torch.ones(8, 4))
    """
    assert_finds(program, "discarded-result")
