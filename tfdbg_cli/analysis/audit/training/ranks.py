"""The base of the rules that compare the ranks of a data-parallel job."""

import hashlib
from collections.abc import Iterable, Sequence
from typing import Any

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import LAYER_KINDS, kind_of, size_of, through_all
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.facts import DevicesStepping, Event, ModelCalled, ModelReplicated
from tfdbg_cli.trace.model import Phase
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value


class RanksRule(TrainingRule):
    """Learns how the job is spread over its ranks, or over the devices of one process."""

    def __init__(self) -> None:
        super().__init__()
        self.splits_model = False  # ranks exchange activations, so each may hold another part of the model
        self.shares_gradients = False
        self.wrapper: list[Place] = []  # where the model was wrapped for data parallelism
        self.call: list[Place] = []  # where the model is called in training
        self.on_devices: list[DevicesStepping] = []
        self._latest_call: ModelCalled | None = None

    def event_happened(self, event: Event) -> None:
        if isinstance(event, ModelReplicated):
            self.wrapper = places_at(event.stack, "the model is replicated")
        elif isinstance(event, DevicesStepping):
            self.on_devices.append(event)
        elif isinstance(event, ModelCalled) and self._latest_call is None:
            self._latest_call = event

    def step_finished(self, step: Step) -> None:
        call, self._latest_call = self._latest_call, None
        if step.run.rank is None or not step.backward:
            return
        if call and not self.call:
            self.call = places_at(call.stack, "the model is called")
        made = (tensor for tensor in step.run.tensors if kind_of(tensor) in LAYER_KINDS and tensor in step.feeds_loss)
        activations = set(step.flow.onward(made, through_all)) - step.from_gradients
        for execution in step.run.executions:
            if execution.node.kind is OpKind.COLLECTIVE:
                if execution.node.phase is not Phase.FORWARD:
                    self.shares_gradients = True
                elif any(tensor in activations and size_of(tensor) > 1 for tensor in execution.inputs):
                    self.splits_model |= any(tensor in step.feeds_loss for tensor in execution.outputs)
        self.rank_stepped(step)

    def rank_stepped(self, step: Step) -> None:
        """Called for each run of a rank that has a backward pass."""

    def layout(self) -> dict[str, Any]:
        return {"splits_model": self.splits_model, "shares_gradients": self.shares_gradients}


def digest(values: Iterable[Value]) -> str:
    """Equal for equal values, in any process."""
    return hashlib.blake2b(b"".join(value.tobytes() for value in values), digest_size=6).hexdigest()


def are_equal(samples: Sequence[Value]) -> bool:
    return len({sample.tobytes() for sample in samples}) == 1
