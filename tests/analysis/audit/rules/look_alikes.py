"""The beginnings that the correct look-alikes of the rules about training share, and a check for them."""

from textwrap import dedent

import pytest

from tests.analysis.audit.auditing import assert_finds, assert_quiet

BEGINNINGS = {
    "torch": """
import copy
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
batches = [(torch.randn(8, 6), torch.randn(8, 2)) for _ in range(6)]
held_out, held_out_targets = torch.randn(8, 6), torch.randn(8, 2)

def network(*middle):
    return nn.Sequential(nn.Linear(6, 12), *middle, nn.Tanh(), nn.Linear(12, 2))

def train(forward, *optimizers):
    for x, y in batches[:4]:
        loss = F.mse_loss(forward(x).float(), y)
        for optimizer in optimizers:
            optimizer.zero_grad()
        loss.backward()
        for optimizer in optimizers:
            optimizer.step()
""",
    "jax": """
import jax
import jax.numpy as jnp
import numpy as np

rng = np.random.default_rng(0)
batches = [(np.float32(rng.normal(size=(8, 6))), np.float32(rng.normal(size=(8, 2)))) for _ in range(5)]
params = {"w1": jnp.float32(rng.normal(size=(6, 12))), "w2": jnp.float32(rng.normal(size=(12, 2)))}

def predict(params, x):
    return jnp.tanh(x @ params["w1"]) @ params["w2"]

def descend(params, gradients, rate=0.01):
    return jax.tree.map(lambda weight, gradient: weight - rate * gradient, params, gradients)
""",
    "tensorflow": """
import keras
import numpy as np
import tensorflow as tf
from keras import layers

keras.utils.set_random_seed(0)
batches = [(np.float32(np.random.normal(size=(8, 6))), np.float32(np.random.normal(size=(8, 2)))) for _ in range(4)]

def network(*middle):
    return keras.Sequential([keras.Input((6,)), layers.Dense(12, "tanh"), *middle, layers.Dense(2)])
""",
}


def cases(**by_framework):
    """Parametrizes a test over `program`, from each framework's endings by name."""
    programs = [
        pytest.param((framework, BEGINNINGS[framework] + dedent(ending)), id=f"{framework}-{name}")
        for framework, endings in by_framework.items()
        for name, ending in endings.items()
    ]
    return pytest.mark.parametrize("program", programs)


def check(program, rule=None):
    """Asserts that only this rule has a finding or, if none is given, that no rule has."""
    framework, text = program
    pytest.importorskip(framework)
    return assert_finds(text, rule) if rule else assert_quiet(text)
