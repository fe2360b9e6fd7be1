"""Decides which of a run's tensors the program used."""

import math
from collections.abc import Iterable
from typing import Any

import torch

from tfdbg_cli.runtimes.eager_evidence import nonfinite_ancestry
from tfdbg_cli.runtimes.torch.meanings import TESTS
from tfdbg_cli.runtimes.torch.memory import TorchTensor
from tfdbg_cli.runtimes.torch.operands import Operands
from tfdbg_cli.runtimes.torch.ops import Call
from tfdbg_cli.trace.meaning import MOVING_MEANINGS, Meaning
from tfdbg_cli.trace.model import Alias, Execution, Mark, Phase, Tensor
from tfdbg_cli.trace.raw_stack import RawStack

_MOST_LOOSE = 16
_SMALLEST_LOSS_SCALE = 128


class Results:
    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._recorder = operands.recorder
        self._used: dict[Tensor, None] = {}
        self._gradients: dict[int, Tensor] = {}  # by the identity of their weight
        # Non-finite tensors that no op has consumed, each with the loose ones that the same Python call took.
        self._loose: dict[Tensor, list[Tensor]] = {}
        self._inner: set[Tensor] = set()  # those of them made inside a module, which may drop what it likes
        self.inside_module = False
        self.scales_loss = False
        self.tainted = False  # whether any op of this run met a non-finite value

    def use(self, native: torch.Tensor) -> Tensor:
        tensor: Tensor = self._operands.tensor(native)
        if tensor.marks and Mark.UNINITIALISED in tensor.marks and not self._recorder.reader.finite(native):
            tensor = Tensor(tensor.name, tensor.dtype, tensor.shape, finite=False, producer=tensor.producer)
        self._used[tensor] = None
        self._operands.checks.submit([(tensor, native)], lambda held: self._recorder.keep_result(tensor, held))
        return tensor

    def use_loss(self, native: torch.Tensor) -> None:
        maker = self._operands.tensor(native).producer
        if maker and maker.node.meaning is Meaning.MULTIPLY and (self.scales_loss or self._has_scale(maker)):
            # The scale may overflow the loss too.
            self.scales_loss = True
            self._used[maker.inputs[0]] = None
        else:
            self.use(native)

    def _has_scale(self, product: Execution) -> bool:
        """A scaler written by hand multiplies the loss by a large power of two."""
        factor = product.inputs[-1]
        value = None if factor.shape or factor.producer else factor.value_or_none()
        return value is not None and float(value) >= _SMALLEST_LOSS_SCALE and math.frexp(float(value))[0] == 0.5

    def use_gradient(self, weight: torch.Tensor, gradient: torch.Tensor) -> Tensor:
        """Replaces the weight's earlier one, so that what counts is the gradient as the optimizer gets it."""
        tensor = self._gradients[id(weight)] = self._operands.tensor(gradient)
        if tensor.finite is False:
            self._recorder.keep_result(tensor, gradient)
        return tensor

    def any_bad(self) -> bool:
        self._operands.checks.flush()
        return any(tensor.finite is False for tensor in (*self._used, *self._gradients.values()))

    def note(self, execution: Execution) -> None:
        """Follow an op that read or made a non-finite value."""
        self.tainted = True
        call = execution.node.attributes
        if isinstance(call, Call) and call.op.plain in TESTS:
            for tensor in execution.inputs:
                self._undo_part_of_test(tensor, execution)
            return
        taken = [each for tensor in execution.inputs for each in self._take(tensor)]
        outputs, meaning = execution.outputs, execution.node.meaning
        bad = [tensor for tensor in (outputs if meaning in MOVING_MEANINGS else outputs[:1]) if tensor.finite is False]
        computes = execution.node.phase is Phase.FORWARD and meaning is not Meaning.CONSTANT
        # Cutting up data that holds a NaN makes no result of it.
        passes_on = meaning in (*MOVING_MEANINGS, Meaning.CAST, Meaning.SELECT)
        if computes and len(bad) == 1 and (not passes_on or (taken and len(outputs) == 1)):
            self._loosen(bad[0], taken)

    def _loosen(self, tensor: Tensor, taken: list[Tensor]) -> None:
        if len(self._loose) >= _MOST_LOOSE:
            self._forget(next(iter(self._inner)) if self._inner else next(reversed(self._loose)))
        self._loose[tensor] = taken
        if self.inside_module:
            self._inner.add(tensor)

    def _forget(self, tensor: Tensor) -> None:
        self._loose.pop(tensor, None)
        self._inner.discard(tensor)

    def _take(self, tensor: Tensor) -> list[Tensor]:
        if tensor.finite is not False and not tensor.aliases:
            return []
        taken = [tensor] if tensor in self._loose else []
        self._forget(tensor)
        if tensor.producer is None and self._loose:
            taken += [each for alias in tensor.aliases for each in self._take_alias(alias)]
        return taken

    def _take_alias(self, alias: Alias) -> list[Tensor]:
        if alias.exact:
            return self._take(alias.tensor)
        taken = [alias.tensor] if alias.tensor in self._loose else []
        self._forget(alias.tensor)
        return taken

    def _undo_part_of_test(self, tensor: Tensor, test: Execution) -> None:
        """isfinite and isclose begin with arithmetic, which must neither consume a tensor nor count as a result."""
        maker = tensor.producer
        if tensor in self._loose and maker and _same_call(maker, test):
            taken = self._loose[tensor]
            self._forget(tensor)
            for each in taken:
                self._loosen(each, [])
                self._undo_part_of_test(each, test)

    def settle(self, weights: Iterable[torch.Tensor], count_loose: bool, last: bool, raised: bool) -> None:
        """Fill in the run's results. `last` says that no later op can consume what is still loose."""
        self._operands.checks.flush()
        updated = self._updated_weights(weights)
        used = [*self._used, *self._gradients.values()]
        for tensor in list(self._loose):
            freed = not (isinstance(tensor, TorchTensor) and tensor.memory() is not None)
            if last or freed:
                if raised or (count_loose and tensor not in self._inner):
                    used.append(tensor)
                self._forget(tensor)
        if self.scales_loss and all(tensor.finite is not False for tensor in updated):
            used = self._without_scaled_overflow(used)
        self._recorder.run.results = list(dict.fromkeys([*used, *updated]))
        self._used, self._gradients, self.tainted = {}, {}, False

    def _updated_weights(self, weights: Iterable[torch.Tensor]) -> list[Tensor]:
        memories = self._operands.memories
        updated = [memory.writes[-1] for memory in memories if memory.is_weight and memory.writes]
        if self.tainted:
            # Not only in place: `self.mean = 0.9 * self.mean + ...`, or through a view.
            seen = [native for native in weights if memories.locate(native)[0].current]
            changed = (self._operands.tensor(native) for native in seen)
            updated += [tensor for tensor in changed if tensor.finite is False and (tensor.producer or tensor.version)]
        for tensor in updated:
            if tensor.finite is False:
                self._recorder.keep_result(tensor, tensor.native())
        return list(updated)

    def _without_scaled_overflow(self, used: list[Tensor]) -> list[Tensor]:
        kept = [tensor for tensor in used if not _spoiled_in_backward(tensor)]
        if len(kept) < len(used):
            self._recorder.run.notice("Scaled gradients overflowed and no weight took them, which is no fault.")
        return kept


def _spoiled_in_backward(tensor: Tensor) -> bool:
    makers = (each.producer for each in nonfinite_ancestry([tensor]))
    return any(maker and maker.node.phase is Phase.BACKWARD for maker in makers)


def _same_call(first: Execution, second: Execution) -> bool:
    stacks: Any = first.node.stack, second.node.stack
    return all(isinstance(stack, RawStack) for stack in stacks) and stacks[0].site() == stacks[1].site()
