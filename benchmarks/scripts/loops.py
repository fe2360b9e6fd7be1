"""Small loops, as a script that prints the CPU seconds of one step: `python loops.py KIND [idle]`.

They are timed in a process of their own so that the real `tfdbg` command can run them, with all that it adds to a job.
With `idle`, a PyTorch loop runs under a dispatch mode that only passes each op on.
"""

import itertools
import sys
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

Step = Callable[[], object]


def mlp() -> Any:
    from torch import nn

    return nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 10))


def training(model: Any = None, next_batch: Callable[[], Any] | None = None) -> Step:
    import torch

    model = model or mlp()
    optimizer, x, y = torch.optim.AdamW(model.parameters(), 1e-3), torch.randn(16, 32), torch.randint(10, (16,))

    def step() -> None:
        loss = torch.nn.functional.cross_entropy(model(next_batch() if next_batch else x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()

    return step


def recurrent() -> Step:
    import torch

    class Recurrent(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.cell, self.head = torch.nn.LSTMCell(32, 32), torch.nn.Linear(32, 10)

        def forward(self, x: torch.Tensor) -> object:
            state = self.cell(x)
            for _ in range(199):
                state = self.cell(x, state)
            return self.head(state[0])

    return training(Recurrent())


def inference() -> Step:
    import torch

    model, x = mlp(), torch.randn(16, 32)
    held = {"optimizer": torch.optim.AdamW(model.parameters())}  # so that its runs are evaluations, which cost more

    def step() -> None:
        with torch.no_grad():
            held["total"] = model(x).sum()

    return step


def replay_buffer(rows: int = 1_000_000) -> Step:
    import torch

    buffer, places = torch.zeros(rows, 32), itertools.cycle(range(100))

    def next_batch() -> torch.Tensor:
        buffer[place := next(places)] = torch.randn(32)
        return buffer[torch.randint(place + 1, (16,))]

    return training(mlp(), next_batch)


def jax_training(width: int) -> Step:
    """A jitted Adam step, whose loss is read."""
    import flax.linen as nn
    import jax
    import numpy as np
    import optax

    model = nn.Sequential([nn.Dense(width), nn.relu, nn.Dense(width), nn.relu, nn.Dense(10)])
    random, batch = np.random.default_rng(0), width // 2
    x, y = jax.device_put((random.normal(size=(batch, 32)).astype(np.float32), random.integers(10, size=batch)))
    optimizer, params = optax.adam(1e-4), jax.jit(model.init)(jax.random.key(0), x)
    held = [params, optimizer.init(params)]

    @jax.jit
    def update(params, state, x, y):
        def loss_of(params):
            return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

        loss, gradients = jax.value_and_grad(loss_of)(params)
        updates, state = optimizer.update(gradients, state)
        return loss, optax.apply_updates(params, updates), state

    def step() -> float:
        loss, *held[:] = update(*held, x, y)
        return float(loss)

    return step


def keras_fit(width: int) -> Step:
    """One step here is a whole `fit` of 500 Adam updates."""
    import keras
    import numpy as np

    random, batch = np.random.default_rng(0), width // 2
    x, y = random.normal(size=(100 * batch, 32)).astype("float32"), random.integers(10, size=100 * batch)
    hidden = [keras.layers.Dense(width, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((32,)), *hidden, keras.layers.Dense(10, "softmax")])
    model.compile("adam", "sparse_categorical_crossentropy")
    return lambda: model.fit(x, y, batch, epochs=5, verbose=0)


def idle_mode() -> AbstractContextManager[object]:
    from torch.utils._python_dispatch import TorchDispatchMode

    class Idle(TorchDispatchMode):
        def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
            return func(*args, **(kwargs or {}))

    return Idle()


# For each kind: what makes its step, how many steps warm it up, and how many are timed.
KINDS: dict[str, tuple[Callable[[], Step], int, int]] = {
    "mlp": (training, 5, 1000),
    "recurrent": (recurrent, 5, 15),
    "inference": (inference, 5, 5000),
    "buffer": (replay_buffer, 5, 95),
    "jax-tiny": (partial(jax_training, 64), 5, 3000),
    "jax-small": (partial(jax_training, 256), 5, 1000),
    "keras-tiny": (partial(keras_fit, 64), 1, 2),
    "keras-small": (partial(keras_fit, 256), 1, 2),
}


if __name__ == "__main__":
    make_step, warm_up, count = KINDS[sys.argv[1]]
    step = make_step()
    with idle_mode() if "idle" in sys.argv[2:] else nullcontext():
        for number in range(warm_up + count):
            if number == warm_up:
                start = time.process_time()
            step()
    print((time.process_time() - start) / count)
