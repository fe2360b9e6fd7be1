"""Follows the calls that write in place, outside any module: to a weight, a gradient, or a tensor that is kept."""

from typing import Any

import torch

from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import Stage
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.light.checks.edges import Edge
from tfdbg_cli.runtimes.torch.light.internals import base_of
from tfdbg_cli.runtimes.torch.light.runs import LightRuns
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee
from tfdbg_cli.runtimes.torch.light.tape.tape import Gradient, Made
from tfdbg_cli.runtimes.torch.light.updates import Updates
from tfdbg_cli.trace.raw_stack import RawStack

_ZEROING = frozenset({"zero_", "_foreach_zero_"})
_LARGEST_PROBED_TARGET = 1 << 16  # elements; of a larger one, only what is written to it is checked
_WEIGHT_WRITTEN = "the step wrote to a weight that is too large to copy"


def is_large_store(target: object) -> bool:
    """Whether it is data, such as a replay buffer, that is too large to save or to check when a part is written."""
    return type(target) is torch.Tensor and not target.requires_grad and target.numel() > _LARGEST_PROBED_TARGET


class Writes:
    def __init__(self, runs: LightRuns, updates: Updates) -> None:
        self._runs, self._updates, self._segmenter = runs, updates, runs.segmenter

    def computes_new_weight(self, args: Any) -> bool:
        """Whether a sum is an update that is not in place, such as `weight - rate * gradient`."""
        if not (self._segmenter.is_past_backward and args and isinstance(args[0], torch.Tensor)):
            return False
        builds_graph = args[0].requires_grad and torch.is_grad_enabled()
        return not builds_graph and self._updates.holds_weight(args[0])

    def before_write(self, callee: Callee, args: Any, kwargs: Any, stack: RawStack) -> bool:
        """For a call that writes in place. Returns whether to make it."""
        runs, updates = self._runs, self._updates
        step, past_backward = runs.step, self._segmenter.is_past_backward
        if callee.name == "grad":
            self._gradient_written(cleared=len(args) < 2 or args[1] is None)
            return True
        targets = tensors_in(kwargs["out"] if kwargs.get("out") is not None else args[0] if args else ())
        for target in targets:
            made = step.tape.source_of(target)
            if type(made) is Gradient:
                self._gradient_written(cleared=callee.name in _ZEROING)
                continue
            is_weight = past_backward and not callee.name.startswith("requires_grad") and updates.holds_weight(target)
            if is_weight:
                updates.by_hand(callee.name, target, args[1:], stack)
            if step.is_dropped and updates.is_dropped_write(target):
                return False
            step.probed.discard(id(made))
            is_own = type(made) is Made and ((base := base_of(target)) is None or id(base) in step.tape.made)
            if not (is_own or step.tape.lost):
                self._save(target, is_weight, args)
        return True

    def _save(self, target: torch.Tensor, is_weight: bool, args: Any) -> None:
        """The call writes to a tensor that outlives the step."""
        step = self._runs.step
        if is_weight:
            if not step.tape.save(target):
                step.tape.lose(_WEIGHT_WRITTEN)
        elif target.numel() <= _LARGEST_PROBED_TARGET:
            step.tape.save(target)
            step.written.append((Edge.KEPT, target))
        else:
            for operand in tensors_in(args[1:]):
                if type(step.tape.source_of(operand)) is Made:
                    step.probe(Edge.KEPT, None, operand)

    def _gradient_written(self, cleared: bool) -> None:
        self._runs.measure_gradients()
        if cleared:
            self.gradients_cleared()
        else:
            self._runs.step.gradients_were_edited = True

    def gradients_cleared(self) -> None:
        if self._segmenter.stage is Stage.BACKWARD:
            self._segmenter.report(events.GradientsCleared())
