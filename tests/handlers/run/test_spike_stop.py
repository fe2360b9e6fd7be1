"""`stop="spike"` on each framework, and the screen that it opens."""

import io
import json

import numpy as np
import pytest

import tfdbg_cli
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.app.session import Options, Session

RANDOM = np.random.default_rng(0)
X, Y = RANDOM.normal(size=(2, 24, 16, 3)).astype(np.float32)
Y[19] *= 100


def train_torch():
    import torch

    model = torch.nn.Linear(3, 3)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4)
    for x, y in zip(torch.tensor(X), torch.tensor(Y), strict=True):
        optimizer.zero_grad()
        (model(x) - y).square().mean().backward()
        optimizer.step()


def train_jax():
    import jax

    @jax.jit
    def step(weight, x, y):
        loss, gradient = jax.value_and_grad(lambda weight: ((x @ weight - y) ** 2).mean())(weight)
        return weight - 1e-4 * gradient, loss

    weight = jax.numpy.eye(3)
    for x, y in zip(X, Y, strict=True):
        weight, _ = step(weight, x, y)


def train_keras():
    import tensorflow as tf

    model = tf.keras.Sequential([tf.keras.Input((3,)), tf.keras.layers.Dense(3)])
    model.compile(tf.keras.optimizers.SGD(1e-4), "mse")
    model.fit(X.reshape(-1, 3), Y.reshape(-1, 3), batch_size=16, shuffle=False, verbose=0)


def answers(train, commands, prepare=lambda session: None, json_output=True):
    stream = io.StringIO()
    session = Session(Options("spike", commands=commands, json=json_output, stream=stream))
    prepare(session)
    try:
        with watching_all_runtimes(session.attach()):
            train()
    finally:
        session.close()
    return [json.loads(line) for line in stream.getvalue().splitlines()] if json_output else stream.getvalue()


@pytest.mark.parametrize(
    ("module", "train", "is_held"),
    [("torch", train_torch, True), ("jax", train_jax, False), ("tensorflow", train_keras, False)],
)
def test_every_framework_stops_at_the_step_of_the_spike(module, train, is_held):
    pytest.importorskip(module)
    why, skip, *_ = answers(train, ["why", "skip"])
    origin = why["data"]["origin"]
    assert (why["data"]["verdict"], origin["code"], origin["step"]) == ("spike", "loss_spike", 20)
    assert skip["ok"] is is_held


def test_the_stop_offers_only_the_commands_that_the_program_has_not_taken():
    pytest.importorskip("torch")

    def take_skip(session):
        session.register_command_handler("skip", lambda args, screen_info=None: ["mine"], "Mine.")

    screen = answers(train_torch, ["skip"], take_skip, json_output=False)
    assert "Stopped before the update of step 20" in screen
    assert [word in screen for word in ("[samples]", "[retry]", "[skip]", "mine")] == [True, True, False, True]


def test_a_program_with_no_figures_is_not_passed_in_silence():
    with pytest.warns(UserWarning, match="no spike could be found"), tfdbg_cli.debug("spike", commands=[]):
        pass
