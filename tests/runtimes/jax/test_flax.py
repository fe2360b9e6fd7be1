from pathlib import Path

import jax
import numpy as np
import pytest

from tests.runtimes.jax.support import first_origin, watch
from tests.support import check
from tests.terminal import Terminal
from tfdbg_cli.trace.run import Capability

nnx = pytest.importorskip("flax.nnx")
EXAMPLE = Path(__file__).parents[3] / "examples/jax_flax_training.py"


def test_example_is_blamed_on_its_log_in_the_third_step():
    origin = check(EXAMPLE)["origin"]
    assert (origin["op"], origin["run"], origin["phase"]) == ("log", 3, "forward")
    assert "jnp.log(" in EXAMPLE.read_text().splitlines()[origin["line"] - 1]


def test_example_is_browsed_stepped_and_edited_in_a_terminal():
    with Terminal(["tfdbg", EXAMPLE], columns=120, rows=40, timeout=240) as terminal:
        terminal.wait_for("jit(train_step)")
        terminal.enter("step")
        terminal.wait_for("Classifier/hidden/dot_general")
        terminal.enter("pt params/logits/bias")
        terminal.wait_for("params/logits/bias (feed)")
        for command in ("break Classifier/logits/add", "continue", "inject Classifier/logits/add 0", "continue"):
            terminal.enter(command)
        terminal.wait_for("run-end")
        terminal.enter("detach")
        assert terminal.wait_for_exit() == 0
        assert f"step 0: loss {np.log(3):.4f}".encode() in terminal.transcript  # equal logits over three classes


def test_nnx_step_updates_its_model_and_names_a_bad_weight():
    class Model(nnx.Module):
        def __init__(self):
            self.first, self.second = nnx.Linear(2, 2, rngs=nnx.Rngs(0)), nnx.Linear(2, 1, rngs=nnx.Rngs(1))

        def __call__(self, x):
            return self.second(self.first(x))

    @nnx.jit
    def step(model, x):
        model.first.bias[...] += 1
        return model(x)

    model, (function, runs) = Model(), watch(step)
    model.second.kernel[...] = jax.device_put(np.array([[1], [np.nan]], np.float32))
    function(model, np.ones((1, 2), np.float32))
    assert model.first.bias[...].tolist() == [1, 1]
    assert Capability.REVERSE in runs[0].runtime.capabilities
    origin = first_origin(runs)
    assert (origin.tensor.name, origin.execution.node.name) == ("model/second/kernel", "Model/Linear/dot_general_1")
