"""Weights that were equal across ranks differ after an update."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.ranks import RanksRule, are_equal, digest
from tfdbg_cli.analysis.audit.training.rule import places_at, subject
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.model import Role

_FEWEST_STEPS_APART = 2


class ReplicasDrift(RanksRule):
    name = "replicas-drift"
    manual = Manual(
        summary="Weights that were equal on all ranks differ after an update, and stay apart.",
        explanation="Each rank then trains a model of its own, on its own share of the data, and only one is saved. "
        "The rule compares a sample of each trained weight across the ranks, at the start of every step. Shards, "
        "batch-norm buffers, accumulation under no_sync, and weights that are averaged every few steps are correct. "
        "In JAX it compares the devices of a pmap or a shard_map; under jit alone, the mistake cannot be made. "
        "TensorFlow's strategies average the gradients themselves.",
        wrong="loss = F.cross_entropy(model.module(x), y)",
        right="loss = F.cross_entropy(model(x), y)",
        before=examples.DATA
        + examples.RANKS
        + examples.MODEL
        + examples.REPLICAS
        + examples.OPTIMIZER
        + "for x, y in batches[torch.distributed.get_rank() :: 2]:",
        after="    optimizer.zero_grad()\n    loss.backward()\n    optimizer.step()\n" + examples.END_RANKS,
        indent=4,
        ranks=2,
    )

    def __init__(self) -> None:
        super().__init__()
        self._digests: dict[str, dict[str, str]] = {}  # by weight and step
        self._trained: set[str] = set()
        self._backward: list[Place] = []
        self._update: list[Place] = []

    def step_finished(self, step: Step) -> None:
        super().step_finished(step)
        if step.run.rank is not None and step.updates:
            self._trained.update(update.name for update in step.updates)
            self._update = self._update or [Place.of(step.updates[0].execution, "each rank makes its own update")]

    def rank_stepped(self, step: Step) -> None:
        self._backward = self._backward or step.backward_place()
        for weight in step.weights:
            if weight.role is Role.WEIGHT and (sample := step.samples.get(weight)) is not None:
                self._digests.setdefault(weight.name, {}).setdefault(str(step.run.step), digest([sample]))

    def job_finished(self) -> None:
        steps = [step for step in self.on_devices if step.weights.keys() == self.on_devices[0].weights.keys()]
        if not steps:
            return
        agreement = {name: [are_equal(step.weights[name]) for step in steps] for name in steps[0].weights}
        apart = [name for name, equal in agreement.items() if _stays_apart(equal)]
        # An ensemble differs from the start, and a sweep of settings gives every device the same batches.
        splits_data = any(not are_equal(samples) for samples in steps[-1].batch)
        # Only the weights start from random numbers. State that starts as zeros may be each device's own.
        apart = [name for name in apart if np.ptp(steps[0].weights[name][0].astype(float))]
        if apart and splits_data and all(equal[0] for equal in agreement.values()):
            # A program that was stopped may have been going to average them, as federated learning does.
            (self.note if self.cut_short else self.report)(
                f"The devices' copies of {subject(apart, 'drift', 'drift')} apart.",
                f"{apart[0]} was equal on all {steps[0].devices} devices at first, and differed in the last "
                f"{agreement[apart[0]].count(False)} of {len(steps)} steps.",
                "Average every gradient over the devices before the update, as jax.lax.pmean does.",
                places_at(steps[0].stack, "each device makes its own update"),
                apart,
            )

    def for_other_ranks(self) -> Any:
        digests = {name: by_step for name, by_step in self._digests.items() if name in self._trained}
        return {"digests": digests, **self.layout()} if digests else None

    def compare_ranks(self, shared: Mapping[int, Any]) -> None:
        ranks = list(shared.values())
        if any(rank["splits_model"] for rank in ranks):
            return
        names = [name for name in ranks[0]["digests"] if all(name in rank["digests"] for rank in ranks)]
        agreement = {name: _agreement([rank["digests"][name] for rank in ranks]) for name in names}
        # Shards differ from the start, though their biases may all begin as zeros.
        if not all(equal[0] for equal in agreement.values() if equal):
            return
        apart = [name for name, equal in agreement.items() if _stays_apart(equal)]
        if not apart:
            return
        equal = agreement[apart[0]]
        skips_wrapper = self.wrapper and not self.shares_gradients
        (self.report if self.wrapper or not self.cut_short else self.note)(  # it may average them after more steps
            f"The ranks' copies of {subject(apart, 'drift', 'drift')} apart.",
            f"{apart[0]} was equal on all {len(ranks)} ranks at first, and differed in the last "
            f"{equal.count(False)} of {len(equal)} steps."
            + ("" if self.shares_gradients else " No gradient was ever exchanged."),
            "Average every gradient over the ranks before the update. With a wrapper, call the wrapper itself.",
            [*self.call, *self._backward, *self.wrapper] if skips_wrapper else [*self._update, *self._backward],
            apart,
        )


def _agreement(ranks: list[dict[str, str]]) -> list[bool]:
    """For each step that all the ranks saw, whether they had the same values."""
    steps = [step for step in ranks[0] if all(step in rank for rank in ranks)]
    return [len({rank[step] for rank in ranks}) == 1 for step in steps]


def _stays_apart(equal: list[bool]) -> bool:
    return equal.count(False) >= _FEWEST_STEPS_APART and not any(equal[equal.index(False) :])


RULE = ReplicasDrift
