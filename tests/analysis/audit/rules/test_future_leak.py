import pytest

from tests.analysis.audit.auditing import audit_text
from tests.analysis.audit.mutations.probes import TORCH
from tests.analysis.audit.probing import RULES, finding_of, planted, plants


@pytest.mark.parametrize(("program", "mutation"), plants("future-leak"))
def test_a_planted_mistake_is_found_at_its_line(program, mutation):
    assert finding_of(program, mutation).fix


def test_the_evidence_names_the_first_op_that_reads_ahead():
    finding = finding_of(*planted("torch causal convolution with batch norm", "future-leak"))
    assert finding.evidence.endswith("The first op at which an earlier position moved is conv/convolution.")


def test_a_leak_behind_a_layer_that_starts_at_zero_is_found_at_a_later_step():
    pytest.importorskip("torch")
    program = """
embed, head, gate = nn.Embedding(30, 8), nn.Linear(8, 30), nn.Linear(8, 8)
nn.init.zeros_(gate.weight)
def loss_of(tokens):
    x = embed(tokens[:, :-1])
    x = x + gate(F.scaled_dot_product_attention(x, x.flip(-1), x))
    return F.cross_entropy(head(x).transpose(1, 2), tokens[:, 1:])
train([embed, head, gate], loss_of, corpus)
"""
    assert [finding.rule for finding in audit_text(f"SEED = 0{TORCH}{program}", RULES).findings] == ["future-leak"]
