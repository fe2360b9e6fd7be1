"""Real jobs for the tests to attach to. Each runs until the test creates its `stop` file."""

import contextlib
import io
import json
import subprocess
import sys
import time

from tests.terminal import ROOT
from tfdbg_cli.app.cli import main
from tfdbg_cli.service import jobs

# A model whose result is NaN while the file `poison` exists. It loads much sooner than a framework does.
SERVING = """
import os, time
import numpy as np
from tests import onnx_models
import onnxruntime

nodes = [onnx_models.node("Log", "log", ["x"]), onnx_models.node("Neg", "neg", ["log_out"])]
session = onnx_models.build(nodes, {"x": np.float32([1, 2])}).session
#SET-UP
count = 0
while not os.path.exists("stop"):
    x = np.float32([-1 if os.path.exists("poison") else 1, 2])
    assert session.run(None, {"x": x})[-1][1] == -np.log(x[1])
    count += 1
    with open("progress", "a") as file:
        file.write(".")
    time.sleep(0.01)
print("finished")
"""

# It trains until it is stopped, or for the number of steps that is its argument.
TRAINING = """
import hashlib, os, sys, time
import torch

torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.BatchNorm1d(8), torch.nn.Dropout(), torch.nn.Linear(8, 1))
optimizer = torch.optim.Adam(model.parameters())
steps = 0
while steps < int(sys.argv[1]) if sys.argv[1:] else not os.path.exists("stop"):
    optimizer.zero_grad()
    loss = model(torch.randn(16, 4)).square().mean()
    loss.backward()
    optimizer.step()
    steps += 1
    with open("progress", "a") as file:
        file.write(".")
    time.sleep(0 if sys.argv[1:] else 0.02)
state = b"".join(tensor.numpy().tobytes() for tensor in model.state_dict().values())
print("result", steps, hashlib.sha256(state).hexdigest())
"""

_LOOP = """
import os, time
while not os.path.exists("stop"):
    step()
    with open("progress", "a") as file:
        file.write(".")
    time.sleep(0.02)
"""
JAX_TRAINING = f"""
import jax, jax.numpy as jnp
held = [jnp.ones((4, 2))]
update = jax.jit(lambda w: w - 1e-3 * jax.grad(lambda w: jnp.tanh(w).sum())(w))
def step():
    held[0] = update(held[0])
{_LOOP}"""
KERAS_TRAINING = f"""
import keras, numpy as np
model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1, "tanh")])
model.compile(keras.optimizers.SGD(1e-3), "mse")
step = lambda: model.train_on_batch(np.full((2, 4), 0.1), np.ones((2, 1)))
{_LOOP}"""


def wait_until(condition, seconds=120):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(0.02)
    return result


class RunningJob:
    def __init__(self, server, folder, source, arguments, environment=None):
        """With no arguments for tfdbg, the script runs under plain Python."""
        self.folder = folder
        folder.mkdir(exist_ok=True)
        (folder / "job.py").write_text(source)
        command = ["tfdbg" if arguments else "python", *arguments, "job.py"]
        self.process = server.start(command, folder / "log", folder / "log", folder, environment)
        self.pid = self.process.pid

    @property
    def log(self):
        return (self.folder / "log").read_text()

    @property
    def steps(self):
        with contextlib.suppress(FileNotFoundError):
            return (self.folder / "progress").stat().st_size
        return 0

    @property
    def description(self):
        return next(job for job in jobs.running_jobs() if job.pid == self.pid)

    def goes_on(self, steps=3):
        target = self.steps + steps
        wait_until(lambda: self.steps >= target or self.process.poll() is not None)
        assert self.process.poll() is None, self.log
        return self

    def is_still(self):
        before = self.steps
        time.sleep(0.4)
        return self.steps == before

    def finish(self):
        (self.folder / "stop").touch()
        return self.process.wait(120)

    def ask(self, *commands):
        return attach(self.pid, *(word for command in commands for word in ("-x", command)))

    def start_client(self):
        """A client in a process of its own, which reads commands from a pipe."""
        command = [sys.executable, "-m", "tfdbg_cli", "attach", str(self.pid), "--json"]
        return subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, bufsize=1, cwd=ROOT)


def attach(*arguments):
    """The JSON records that `tfdbg attach` prints."""
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        main(["attach", "--json", *map(str, arguments)])
    return [json.loads(line) for line in printed.getvalue().splitlines()]


def tell(client, command):
    print(command, file=client.stdin)
    return json.loads(client.stdout.readline())
