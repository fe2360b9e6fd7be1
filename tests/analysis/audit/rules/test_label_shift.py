import pytest

from tests.analysis.audit.auditing import assert_finds, audit_text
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


_LATE_START = """
import copy, torch, torch.nn.functional as F
from torch import nn

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(30, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 30)

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.rnn(self.embed(tokens))[0]).transpose(1, 2), tokens)  # origin

model, corpus = Model(), torch.randint(30, (20, 4, 10))
teacher = copy.deepcopy(model).eval()
{before}
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for tokens in corpus[:4]:
    {each_step}
    optimizer.zero_grad()
    model(tokens).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "before, each_step",
    [
        ("for tokens in corpus: tokens.float().mean().item()", ""),
        ("with torch.no_grad(): [teacher.embed(tokens).sum().item() for tokens in corpus]", ""),
        ("", "with torch.no_grad(): [teacher.embed(part) for part in tokens.chunk(2)]"),
    ],
    ids=["long preparation", "long evaluation", "a teacher first"],
)
def test_training_is_probed_whatever_comes_before_it(before, each_step):
    pytest.importorskip("torch")
    assert_finds(_LATE_START.format(before=before, each_step=each_step), "label-shift", RULES)
