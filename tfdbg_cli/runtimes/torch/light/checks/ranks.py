"""With sharded weights, a replay needs every rank. They agree in the all-reduce that totals the gradient norms."""

import math
from dataclasses import dataclass
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.light.checks.edges import Edge
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.tape.models import Weights


@dataclass
class Verdict:
    flags: torch.Tensor  # on the device; give its values to `settle`
    all_replay: bool = False

    def settle(self, values: list[float]) -> None:
        total, refusals = values
        self.all_replay = not math.isfinite(total) and not refusals


def share(step: Step, weights: Weights, is_traced: bool) -> Verdict:
    """Turn the step's local norms into those of the whole gradients. Every rank must call this, and none waits."""
    gradients = step.gradients
    assert gradients is not None
    mesh: Any = next(weight.device_mesh for weight in weights.natives if hasattr(weight, "device_mesh"))
    device = gradients.vector.device
    totals = [probe.total for probe in step.probes if probe.edge is Edge.LOSS]
    loss = sum((total.to(device) if isinstance(total, torch.Tensor) else total for total in totals), 0.0)
    copies = [mesh.size() / _shard_count(weight) for weight in gradients.weights]
    squares = gradients.vector.float().square() / _to_device(copies, device)
    refusals = _to_device([float(is_traced or step.tape.lost is not None)], device)
    shared = torch.cat([squares, (squares.sum() + loss).reshape(1), refusals])
    for axis in range(mesh.ndim):
        torch.distributed.all_reduce(shared, group=mesh.get_group(axis))
    gradients.vector = shared[:-2].sqrt()
    return Verdict(shared[-2:])


def _shard_count(weight: Any) -> int:
    placements = getattr(weight, "placements", ())
    return math.prod(weight.device_mesh.size(axis) for axis, part in enumerate(placements) if not part.is_replicate())


def _to_device(numbers: list[float], device: torch.device) -> torch.Tensor:
    return torch.tensor(numbers, device="cpu").to(device, non_blocking=True)
