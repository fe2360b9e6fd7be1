"""Averages a retry's gradients over the ranks, as DistributedDataParallel did for the first pass."""

from collections.abc import Callable, Sequence

import torch
from torch.nn.parallel import DistributedDataParallel

from tfdbg_cli.runtimes.torch.internals import unobserved, unpatched_tolist
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Weights
from tfdbg_cli.runtimes.torch.light.tape.tape import Tape


class Replicas:
    """The models of a step that other ranks train too."""

    def __init__(self, tape: Tape, weights: Weights) -> None:
        self._tape, self._weights = tape, weights
        self._models: list[DistributedDataParallel] = [
            replica for model in tape.models.values() for replica in model.replicas
        ]

    @property
    def communicate(self) -> bool:
        return bool(self._models) or self._weights.is_sharded or self._tape.has(CallKind.COLLECTIVE)

    @property
    def share_update(self) -> bool:
        is_distributed = self.communicate and torch.distributed.is_initialized()
        return is_distributed and torch.distributed.get_world_size() > 1 and self._tape.has(CallKind.BACKWARD)

    def retry_obstacle(self) -> str | None:
        """A retry may be paused at any op, so it can have no collective but the one that this class makes."""
        if self._weights.is_sharded:
            return "its weights are sharded, so every op needs the other ranks"
        if self._tape.has(CallKind.COLLECTIVE):
            return "it calls a collective of its own, which a retry cannot repeat"
        if any(model.process_group is not self._models[0].process_group for model in self._models):
            return "its models belong to different process groups"
        if any(weight.grad is not None and weight.grad.is_sparse for weight in self._shared_weights()):
            return "the ranks share a sparse gradient"
        return None

    def average(self, has_failed: bool, before_all_reduce: Callable[[], None] | None) -> bool:
        """Every rank must call this once for each retry. Returns False, and changes nothing, if any rank's has failed.

        All the gradients go in one all-reduce, so that a pause in between cannot leave the other ranks waiting.
        """
        weights, group = self._shared_weights(), self._models[0].process_group
        device = weights[0].device if weights else self._models[0].device
        with torch.no_grad():
            parts = [torch.zeros_like(weight) if weight.grad is None else weight.grad for weight in weights]
            flags = [has_failed, *(weight.grad is not None for weight in weights)]
            parts.append(torch.tensor(flags, dtype=parts[0].dtype if parts else None, device=device))
            joined = torch.cat([part.flatten().to(device) for part in parts]) / group.size()
            if before_all_reduce:
                before_all_reduce()
            torch.distributed.all_reduce(joined, group=group)
            *means, _ = joined.split([part.numel() for part in parts])
            with unobserved():
                any_failed, *are_used = unpatched_tolist(joined[-len(flags) :])
            for weight, part, mean, is_used in zip(weights, parts, means, are_used, strict=False):
                if is_used and not any_failed:
                    weight.grad = part.copy_(mean.view(part.shape))
        return not any_failed

    def _shared_weights(self) -> Sequence[torch.Tensor]:
        """In an order that is the same on every rank."""
        shared = {
            id(weight): weight
            for model in self._models
            for name, weight in model.module.named_parameters()
            if id(weight) in self._weights.identities and name not in model.parameters_to_ignore
        }
        return list(shared.values())
