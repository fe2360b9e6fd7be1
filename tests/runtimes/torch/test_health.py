"""The sampled health figures, against the whole tensors."""

import pytest
import torch

from tfdbg_cli.runtimes.torch.health import HealthMeter


def measured_step(model, loss):
    names, weights = zip(*model.named_parameters(), strict=True)
    optimizer, meter = torch.optim.SGD(weights, lr=torch.tensor(0.5)), HealthMeter(lambda: [model])
    before = {name: weight.detach().clone() for name, weight in model.named_parameters()}
    loss.backward()
    norms = [weight.grad.norm().item() for weight in weights]
    random_state = torch.get_rng_state()
    health = meter.measure(names, weights, norms, optimizers=[optimizer])
    optimizer.step()
    meter.updated()
    assert torch.equal(random_state, torch.get_rng_state())
    return health, before


def test_large_weight_is_estimated_within_a_few_percent():
    torch.manual_seed(0)
    layer = torch.nn.Linear(1024, 512)
    health, before = measured_step(layer, layer(torch.randn(8, 1024)).square().mean())
    change = (layer.weight - before["weight"]).norm() / before["weight"].norm()
    assert health.lr == 0.5
    assert health.weight_norms["weight"] == pytest.approx(before["weight"].norm().item(), rel=0.03)
    assert health.update_ratios["weight"] == pytest.approx(change.item(), rel=0.05)


def test_dead_units_are_those_of_layers_and_not_the_unused_rows_of_an_embedding():
    torch.manual_seed(0)
    model = torch.nn.ModuleDict(
        {
            "table": torch.nn.Embedding(50, 4),
            "plain": torch.nn.Linear(4, 8, bias=False),
            "transposed": torch.nn.ConvTranspose1d(8, 6, 1),
        }
    )
    hidden = model["plain"](model["table"](torch.tensor([1, 2]))) * torch.tensor([0.0] * 2 + [1.0] * 6)
    health, _ = measured_step(model, model["transposed"](hidden.T)[:3].sum())
    assert health.dead_units == {"plain.weight": 0.25, "transposed.weight": 0.5}
