import pytest

from tests.analysis.audit.auditing import audit_text
from tests.analysis.audit.mutations.probes import TORCH
from tests.analysis.audit.probing import RULES, finding_of, planted, plants


@pytest.mark.parametrize(("program", "mutation"), plants("samples-mix"))
def test_a_planted_mistake_is_found_at_its_line(program, mutation):
    assert finding_of(program, mutation).fix


def test_the_evidence_names_the_reshape_and_its_shapes():
    finding = finding_of(*planted("torch sequence-first regressor", "samples-mix"))
    assert "which turns (6, 10, 3) into (10, 6, 3)" in finding.evidence


def test_a_norm_along_the_batch_gets_only_a_note():
    pytest.importorskip("torch")
    program = """
project, head = nn.Linear(3, 8), nn.Linear(8, 4)
def loss_of(x, y):
    return F.cross_entropy(head(F.normalize(project(x).mean(1), dim=0)), y)
train([project, head], loss_of, signals, classes)
"""
    result = audit_text(f"SEED = 0{TORCH}{program}", RULES)
    assert (result.findings, [note.rule for note in result.notes]) == ([], ["samples-mix"])


def test_a_script_that_only_predicts_is_probed_too():
    pytest.importorskip("torch")
    program = """
class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.rnn = nn.LSTM(3, 8)
    def forward(self, x):
        return self.rnn(x.view(10, 6, 3))[0].mean(0)
with torch.no_grad():
    Model().eval()(signals[0])
"""
    assert [finding.rule for finding in audit_text(f"SEED = 0{TORCH}{program}", RULES).findings] == ["samples-mix"]
