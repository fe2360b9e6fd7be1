import inspect

import pytest

from tests.runtimes.torch.programs import watched
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")

# Each with its class, and the module in which a fault is planted.
MODELS = {
    "distilbert/distilgpt2": ("AutoModelForCausalLM", "transformer.h.3.mlp", "model/transformer/h.3/mlp/"),
    "google-t5/t5-small": ("AutoModelForSeq2SeqLM", "decoder.block.2.layer.1", "model/decoder/block.2/layer.1/"),
}


def add_root_of_zero(module, args, output):
    hidden = output[0] if isinstance(output, tuple) else output
    hidden = hidden + (hidden * 0).square().sqrt()
    return (hidden, *output[1:]) if isinstance(output, tuple) else hidden


@pytest.mark.parametrize("name", MODELS)
def test_healthy_training_raises_no_alarm_and_a_planted_fault_is_traced(name):
    kind, path, scope = MODELS[name]
    model = getattr(transformers, kind).from_pretrained(name).train()
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)

    def train(tokens):
        optimizer.zero_grad()
        model(tokens, attention_mask=torch.arange(6) < torch.tensor([[6], [4]]), labels=tokens).loss.backward()
        optimizer.step()

    step, runs = watched(train, Plan(Level.CHECK))
    step(torch.randint(1000, (2, 6)))
    assert (find_fault(runs[0]).verdict, runs[0].notices) == ("healthy", [])
    model.get_submodule(path).register_forward_hook(add_root_of_zero)
    step(torch.randint(1000, (2, 6)))
    node = find_fault(runs[1]).origins[0].execution.node
    assert (node.op, node.forward.name) == ("SqrtBackward0", scope + "sqrt")
    assert (node.location().file, node.location().line) == (__file__, inspect.getsourcelines(add_root_of_zero)[1] + 2)
