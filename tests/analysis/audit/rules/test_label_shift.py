import pytest

from tests.analysis.audit.auditing import audit_text
from tests.analysis.audit.mutations.probes import TORCH
from tests.analysis.audit.probing import RULES, finding_of, planted, plants


@pytest.mark.parametrize(("program", "mutation"), plants("label-shift"))
def test_a_planted_mistake_is_found_at_its_line(program, mutation):
    assert finding_of(program, mutation).fix


def test_labels_that_the_model_shifts_again_are_said_to_be_shifted_twice():
    finding = finding_of(*planted("torch GPT-2 that shifts its own labels", "label-shift"))
    assert "shifted twice" in finding.message
    assert "is the token two positions on" in finding.evidence


def test_a_model_whose_positions_are_all_apart_gets_only_a_note():
    pytest.importorskip("torch")
    program = """
model = nn.Sequential(nn.Embedding(30, 4), nn.Linear(4, 30))
train([model], lambda tokens: F.cross_entropy(model(tokens).transpose(1, 2), tokens), corpus)
"""
    result = audit_text(f"SEED = 0{TORCH}{program}", RULES)
    assert (result.findings, [note.rule for note in result.notes]) == ([], ["label-shift"])
