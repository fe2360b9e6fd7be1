import numpy as np
import pytest

from tests.analysis.audit.auditing import audit_text
from tests.analysis.audit.mutations.probes import TORCH
from tests.analysis.audit.probing import RULES
from tfdbg_cli.analysis.audit.probes.replay import moved

JOB = """
embed, norm, head = nn.Embedding(30, 8), nn.BatchNorm1d(12), nn.Linear(8, 30)
layer, rnn = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True), nn.GRU(8, 8, batch_first=True)
layers = nn.ModuleList([embed, norm, layer, rnn, head])
def loss_of(tokens):
    logits = head(rnn(layer(norm(embed(tokens[:, :-1]))))[0])
    return F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:])
train(layers, loss_of, corpus)
state = [*layers.state_dict().values(), *(weight.grad for weight in layers.parameters()), torch.get_rng_state()]
print([tensor.tolist() for tensor in state])
"""


def test_a_probed_job_ends_with_the_weights_buffers_gradients_and_generator_that_it_has_alone(capsys):
    pytest.importorskip("torch")
    program = f"SEED = 0{TORCH}{JOB}"
    exec(program, {})
    alone = capsys.readouterr().out
    result = audit_text(program, RULES)
    assert [finding.rule for finding in result.findings] == ["future-leak"]  # so it was replayed
    assert capsys.readouterr().out == alone


def test_rounding_is_not_movement():
    before = np.array([1, -2, 1e-9, -np.inf, np.nan, 3], np.float32)
    after = np.array([np.nextafter(before[0], np.float32(2)), -2, 2e-9, -np.inf, np.nan, 3.01], np.float32)
    after[1] = np.nextafter(before[1], np.float32(0))
    assert moved(before, after).tolist() == [False] * 5 + [True]
