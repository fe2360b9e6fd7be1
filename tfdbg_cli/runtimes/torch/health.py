"""Turns a training step's gradient norms into its health figures, and samples the costlier ones. It never waits."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import torch

from tfdbg_cli.runtimes.torch.capture.values import MEMORY
from tfdbg_cli.trace.health import StepHealth, is_sampled_step, total_norm

# A larger weight is judged by this many of its elements, so that sampling needs no copy of the model.
_MOST_ELEMENTS = 1 << 14
_FEWEST_INPUTS_OF_A_UNIT = 64
_LONGEST_DOT = 1 << 15  # elements; a longer one would lose digits, and wake BLAS's threads
_STRIDED, _FLOAT32, _NUMPY_FLOAT32 = torch.strided, torch.float32, np.dtype(np.float32)
_PLAIN = (torch.Tensor, torch.nn.Parameter)
_LAYERS_WITH_UNITS = (torch.nn.Linear, torch.nn.Conv1d, torch.nn.Conv2d, torch.nn.Conv3d)

_Receiver = Callable[[dict[str, float]], None]


class _Sample(NamedTuple):
    name: str
    weight: torch.Tensor
    elements: torch.Tensor  # a copy, from before the update
    norm: torch.Tensor  # of those elements


class HealthMeter:
    """Measures one job. Call `measure` before each update, and `updated` after it, both hidden from any tracing.

    `models` gives the program's outermost modules. Without them, only layers that have a bias get dead units.
    """

    def __init__(self, models: Callable[[], Iterable[torch.nn.Module]] = tuple) -> None:
        self._models = models
        self._updates = 0
        self._sampled: tuple[StepHealth, list[_Sample]] | None = None
        self._in_transit: list[tuple[list[str], torch.Tensor, _Receiver]] = []

    def measure(
        self,
        names: tuple[str, ...],
        weights: Sequence[torch.Tensor],
        norms: Sequence[float],
        *,
        loss: float | None = None,
        loss_scale: float = 1.0,
        optimizers: Iterable[torch.optim.Optimizer] = (),
        always_sample: bool = False,
        health: StepHealth | None = None,
    ) -> StepHealth:
        """The step's figures, from the norms of its weights' gradients, which the caller has just waited for.

        `loss_scale` is divided out of the norms, not out of the loss. A later call in the same step replaces this one.
        The figures go into `health`, if a run that is already over holds one for them.
        """
        if self._in_transit:
            self._receive()
        if loss_scale != 1.0:
            norms = [norm / loss_scale if loss_scale else math.nan for norm in norms]
        health = health or StepHealth()
        health.loss, health.grad_norm = loss, total_norm(norms) if norms else None
        health.names, health.grad_norms = names, norms
        self.read_learning_rate(health, optimizers)
        self._sampled = None
        if always_sample or is_sampled_step(self._updates + 1):
            with torch.no_grad():
                self._sample(health, dict(zip(names, weights, strict=True)))
        return health

    def read_learning_rate(self, health: StepHealth, optimizers: Iterable[torch.optim.Optimizer]) -> None:
        """Take the rate of the first optimizer's first group, which is the one that trainers log."""
        for optimizer in optimizers:
            rate = optimizer.param_groups[0].get("lr") if optimizer.param_groups else None
            if isinstance(rate, torch.Tensor):
                self._read({"lr": rate.detach().reshape(())}, lambda figures: setattr(health, "lr", figures["lr"]))
            elif rate is not None:
                health.lr = float(rate)
            return

    def updated(self) -> None:
        """End the step. If it was sampled, see how far its weights have moved."""
        self._updates += 1
        sampled, self._sampled = self._sampled, None
        if sampled is None:
            return
        health, samples = sampled
        with torch.no_grad():
            ratios = {
                sample.name: torch.dist(_elements_of(sample.weight), sample.elements) / sample.norm
                for sample in samples
            }

        def receive(figures: dict[str, float]) -> None:
            # A weight that was all zeros, as a bias often begins, has no ratio.
            finite = {name: ratio for name, ratio in figures.items() if math.isfinite(ratio)}
            health.update_ratios = {**(health.update_ratios or {}), **finite}

        self._read(ratios, receive)

    def _sample(self, health: StepHealth, weights: Mapping[str, torch.Tensor]) -> None:
        samples = []
        for name, weight in weights.items():
            if _is_dense_and_real(weight):
                elements = _elements_of(weight).clone()
                samples.append(_Sample(name, weight, elements, torch.linalg.vector_norm(elements)))
        self._sampled = health, samples
        factors = {sample.name: math.sqrt(sample.weight.numel() / sample.elements.numel()) for sample in samples}

        def receive_norms(figures: dict[str, float]) -> None:
            whole = {name: norm * factors[name] for name, norm in figures.items()}
            health.weight_norms = {**(health.weight_norms or {}), **whole}

        def receive_dead_units(figures: dict[str, float]) -> None:
            health.dead_units = {**(health.dead_units or {}), **figures}

        self._read({sample.name: sample.norm for sample in samples}, receive_norms)
        self._read(self._dead_units(weights), receive_dead_units)

    def _dead_units(self, weights: Mapping[str, torch.Tensor]) -> dict[str, torch.Tensor]:
        """The share of each layer's output units that got no gradient from this batch, by the name of its weight.

        Other weights are left out, since most rows of an embedding rightly get none.
        """
        layers = (layer for model in self._models() for layer in model.modules())
        # Reading `layer.weight` could run a parametrization, so the layer's own parameters are listed instead.
        known = {
            id(own) for layer in layers if isinstance(layer, _LAYERS_WITH_UNITS) for own in layer.parameters(False)
        }
        shares = {}
        for name, weight in weights.items():
            if not name.endswith("weight") or weight.grad is None or not _is_dense_and_real(weight.grad):
                continue
            bias = weights.get(name.removesuffix("weight") + "bias")
            bias_gradient = None if bias is None or bias.grad is None else _local(bias.grad)
            if bias_gradient is None and id(weight) not in known:
                continue
            if (dead := _units_without_gradient(_local(weight.grad), bias_gradient)) is not None:
                shares[name] = dead.float().mean()
        return shares

    def _read(self, scalars: Mapping[str, torch.Tensor], receive: _Receiver) -> None:
        """Hand over the scalars as floats, a device at a time: now from the CPU, and else after the next wait."""
        for device in {scalar.device for scalar in scalars.values()}:
            names = [name for name, scalar in scalars.items() if scalar.device == device]
            stacked = torch.stack([scalars[name] for name in names])
            if stacked.is_cpu:
                receive(dict(zip(names, stacked.tolist(), strict=True)))
            else:
                self._in_transit.append((names, stacked.to("cpu", non_blocking=True), receive))

    def _receive(self) -> None:
        arrived, self._in_transit = self._in_transit, []
        for names, stacked, receive in arrived:
            receive(dict(zip(names, stacked.tolist(), strict=True)))


def small_norms(natives: list[torch.Tensor]) -> list[float] | None:
    """The norm of each, if all are small, float32 and on the CPU. numpy then reads them sooner than any op."""
    norms = []
    for native in natives:
        if native.dtype is not _FLOAT32 or type(native) not in _PLAIN or not native.is_cpu:
            return None
        if native.layout is not _STRIDED or not native.is_contiguous():
            return None
        count, address = native.numel(), native.data_ptr()
        if count > _LONGEST_DOT or address == native.storage_offset() * 4:  # or it has no memory
            return None
        numbers = np.frombuffer(MEMORY, _NUMPY_FLOAT32, count, address)
        norms.append(math.sqrt(np.vdot(numbers, numbers)))
    return norms


def _local(native: torch.Tensor) -> torch.Tensor:
    """This rank's part of a sharded tensor, and all of any other."""
    to_local = getattr(native, "to_local", None)
    return (to_local() if to_local else native).detach()


def _is_dense_and_real(native: torch.Tensor) -> bool:
    is_dense = native.layout is torch.strided and not native.is_meta
    return is_dense and native.is_floating_point() and _local(native).numel() > 0


def _elements_of(weight: torch.Tensor) -> torch.Tensor:
    """All of a small weight, and the same evenly spread elements of a large one each time, as float32."""
    flat = _local(weight).reshape(-1)
    return flat[:: _stride_over(len(flat), _MOST_ELEMENTS)].float()


def _stride_over(length: int, most: int) -> int:
    """A stride that takes at most so many elements. It shares no factor with the length, so it visits every column."""
    stride = -(-length // most)
    while math.gcd(stride, length) != 1:
        stride += 1
    return stride


def _units_without_gradient(gradient: torch.Tensor, bias_gradient: torch.Tensor | None) -> torch.Tensor | None:
    """A flag for each output unit. None if the shapes do not show which axis holds the units."""
    if not gradient.dim() or (bias_gradient is not None and bias_gradient.dim() != 1):
        return None
    if bias_gradient is not None and len(bias_gradient) != len(gradient):
        if gradient.dim() == 1 or gradient.shape[1] != len(bias_gradient):
            return None
        gradient = gradient.transpose(0, 1)  # a transposed convolution, or GPT-2's Conv1D
    if gradient.dim() > 1:
        most = max(_MOST_ELEMENTS // len(gradient), _FEWEST_INPUTS_OF_A_UNIT)
        gradient = gradient[:, :: _stride_over(gradient.shape[1], most)]
    dead = ~gradient.reshape(len(gradient), -1).any(dim=1)
    return dead if bias_gradient is None else dead & (bias_gradient == 0)
