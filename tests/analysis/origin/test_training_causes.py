"""The words for faults that are common in training, and that happen inside one fused op."""

import pytest

from tests.support import debug

torch = pytest.importorskip("torch")


def explained(function, *arguments):
    _, records = debug(function, ["run", "why"], lambda wrapped: wrapped(*arguments))
    return " ".join(records[-1]["text"].split())


def test_a_loss_over_no_targets_is_called_0_over_0():
    text = explained(torch.nn.CrossEntropyLoss(), torch.ones(5, 4), torch.full((5,), -100))
    assert "0/0: every target is ignored" in text


def test_adam_in_float16_loses_its_epsilon():
    weight = torch.nn.Parameter(torch.ones(2, dtype=torch.float16))
    optimizer = torch.optim.Adam([weight])

    def train(x):
        (weight * x).sum().backward()
        optimizer.step()

    text = explained(train, torch.tensor([1, 0], dtype=torch.float16))
    assert weight.isnan().tolist() == [False, True]
    assert "epsilon and a small squared gradient both round to 0 in float16" in text
