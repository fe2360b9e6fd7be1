"""Describes what a torch program does to the segmenter, which divides it into runs and steps."""

from collections.abc import Hashable, Iterable, Sequence
from typing import Any
from weakref import WeakSet, ref

import torch

from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import STAGES_THAT_MAY_END, Segmenter, Stage
from tfdbg_cli.runtimes.torch.capture.names import NamedNatives, is_readable
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.internals import is_inside_custom_function, write_count
from tfdbg_cli.runtimes.torch.training.backward import BackwardTracer
from tfdbg_cli.runtimes.torch.training.results import Results
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.model import Phase, Role
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import RunKind


class StepReporter:
    """Makes the events that take knowledge of torch to recognise. It never starts or finishes a run."""

    def __init__(
        self, operands: Operands, backward: BackwardTracer, results: Results, segmenter: Segmenter | None = None
    ) -> None:
        self._builder, self._storages, self._backlog = operands.builder, operands.storages, results.backlog
        self._segmenter = segmenter or operands.builder.segmenter
        self._backward, self._results = backward, results
        self.optimizers: WeakSet[torch.optim.Optimizer] = WeakSet()
        self._stepped: WeakSet[torch.optim.Optimizer] = WeakSet()
        # The weights of a step whose update is still to come, each with its write count and whether it has a gradient.
        self._awaiting_update: list[tuple[ref[torch.Tensor], int, bool]] = []
        self._looked_for_optimizers = False

    @property
    def trains(self) -> bool:
        return self._segmenter.position[0] is not RunKind.INFERENCE

    def find_optimizers(self) -> None:
        """Report the optimizers in the program's variables, which may have been made before we began to watch."""
        self._looked_for_optimizers = True
        for variables in user_variables():
            for variable in list(variables.values()):
                if issubclass(type(variable), torch.optim.Optimizer):
                    self.optimizer_seen(variable)

    def optimizer_seen(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizers.add(optimizer)
        self._segmenter.report(events.OptimizerSeen(_updates_made(optimizer)))

    def optimizer_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if optimizer not in self._stepped:  # once only, since reading its count may wait for a device
            self._stepped.add(optimizer)
            self.optimizer_seen(optimizer)

    def module_call(self, module: torch.nn.Module, site: Hashable, feeds: NamedNatives) -> events.ModuleCall:
        takes_graph = any(native.grad_fn for _, native in feeds)
        records_graph = torch.is_grad_enabled() or is_inside_custom_function()
        return events.ModuleCall(id(module), site, takes_graph, records_graph, module.training)

    def module_called_in_wrapper(self, module: torch.nn.Module) -> None:
        """The wrapper decides where its runs end, so a module call only tells whether the run is a training one."""
        if module.training and torch.is_grad_enabled() and self._segmenter.stage is Stage.PREPARING:
            if not self._looked_for_optimizers:
                self.find_optimizers()
            self._segmenter.report(self.module_call(module, None, ()))

    def module_returned(self, outputs: Sequence[torch.Tensor]) -> None:
        differentiable = any(native.requires_grad for native in outputs) or is_inside_custom_function()
        self._segmenter.report(events.ModuleReturn(differentiable))

    def top_level_op(self, op: Op, args: Sequence[Any], site: Hashable, builds_graph: bool) -> events.TopLevelOp:
        if self._segmenter.stage not in STAGES_THAT_MAY_END:
            return events.TopLevelOp(site)
        return events.TopLevelOp(site, self._continues_run(op, tensors_in(args), builds_graph))

    def _continues_run(self, op: Op, natives: Sequence[torch.Tensor], builds_graph: bool) -> bool:
        if builds_graph and any(native.is_leaf and native.requires_grad for native in natives):
            return False
        if op.writes or (natives and not self._builder.watching):
            return True
        for native in natives:
            storage, layout = self._storages.peek(native)
            if storage.is_weight or self._backlog.phase_of(native, storage) or self._backlog.has_written(storage):
                return True
            if _was_computed(storage.current.get(layout)):
                return True
        return False

    def is_part_of_update(self, op: Op, natives: Sequence[torch.Tensor]) -> bool:
        """Whether an op after the backward pass belongs to an update written by hand. Reports the update itself."""
        is_part = False
        for native in natives:
            storage, layout = self._storages.peek(native)
            known = storage.current.get(layout)
            phase = self._backlog.phase_of(native, storage) or (known and known.producer and known.producer.node.phase)
            is_part |= storage.is_weight or bool(known and known.role is Role.GRADIENT)
            is_part |= bool(phase and phase is not Phase.FORWARD)
            if storage.is_weight and (op.writes or op.kind in (OpKind.SUBTRACT, OpKind.ADD)):
                self._segmenter.report(events.Update())
        return is_part

    def zeroing(self, natives: Sequence[torch.Tensor]) -> None:
        """An op is about to fill these with zeros."""
        leaves = self._backward.leaves.values()
        if self._segmenter.stage is Stage.BACKWARD and natives and any(leaf.grad is natives[0] for leaf in leaves):
            self._segmenter.report(events.GradientsCleared())

    def holds_gradients(self) -> bool:
        """Whether the next backward pass will add to this run's gradients. Non-finite ones end their step."""
        if not self._has_gradients():
            return False
        if self._results.may_only_have_overflowed():
            return True  # scaled gradients may overflow in any micro-batch, and the scaler skips the whole step
        results = self._builder.run.results
        return not (self._results.any_nonfinite() or any(tensor.finite is False for tensor in results))

    def run_ending(self) -> None:
        if self._segmenter.stage is Stage.BACKWARD and self._has_gradients():
            self._segmenter.report(events.GradientsKept())

    def _has_gradients(self) -> bool:
        weights: Iterable[torch.Tensor] = self._backward.leaves.values()
        if self._builder.run.finished and not self._builder.watching:  # an untraced backward pass shows no leaves
            groups = [group for optimizer in self.optimizers for group in optimizer.param_groups]
            weights = (weight for group in groups for weight in group["params"])
        return any(weight.grad is not None for weight in weights)

    def expect_update(self, weights: Iterable[torch.Tensor]) -> None:
        """A wrapped call has ended in the middle of a step, so its update will be made where we do not see it."""
        self._awaiting_update = [
            (ref(weight), write_count(weight), weight.grad is not None)
            for weight in weights
            if weight.requires_grad and weight.is_leaf and not weight.is_inference()
        ]

    def catch_up(self) -> None:
        """Before a wrapped call, end the open step if a weight has been written since, or its gradient dropped."""
        awaiting, self._awaiting_update = self._awaiting_update, []
        for reference, writes, had_gradient in awaiting:
            weight = reference()
            if weight is not None and (write_count(weight) != writes or (had_gradient and weight.grad is None)):
                self._segmenter.report(events.Update())
                self._segmenter.end_run()
                return
        self._awaiting_update = awaiting


def _was_computed(tensor: TorchTensor | None) -> bool:
    return tensor is not None and bool(tensor.producer or tensor.aliases)


def _updates_made(optimizer: torch.optim.Optimizer) -> int:
    """The optimizer's own count, or 0 if it keeps none, as SGD does not."""
    states = vars(optimizer).get("state", {}).values()
    counts = [state.get("step") for state in states if isinstance(state, dict)]
    numbers = [count.item() if is_readable(count) and count.numel() == 1 else count for count in counts]
    return max((int(number) for number in numbers if isinstance(number, int | float)), default=0)
