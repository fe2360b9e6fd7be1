"""Decides which of a run's tensors the program used."""

import math
from collections.abc import Iterable

import torch

from tfdbg_cli.runtimes.links import nonfinite_ancestry
from tfdbg_cli.runtimes.torch.capture.op_kinds import TESTS
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Call
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.trace.model import Execution, Mark, Phase, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack

_MOST_LOOSE = 16
_LONGEST_TEST = 16  # ops
_SMALLEST_LOSS_SCALE = 128

Taken = dict[Tensor, "Taken"]


class Results:
    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._builder = operands.builder
        self._used: dict[Tensor, None] = {}
        self._gradients: dict[int, Tensor] = {}  # by the identity of their weight
        self._replaced: dict[TorchTensor, None] = {}
        # Non-finite tensors that no op has consumed, each with the loose ones that the same Python call took.
        self._unconsumed_nonfinite: Taken = {}
        self._inner: set[Tensor] = set()  # those of them made inside a module, which may drop what it likes
        self.inside_module = False
        self.scales_loss = False
        self.tainted = False  # whether any op of this run met a non-finite value

    def use(self, native: torch.Tensor) -> Tensor:
        tensor: Tensor = self._operands.tensor(native)
        if tensor.marks and Mark.UNINITIALISED in tensor.marks and not self._builder.reader.finite(native):
            tensor = Tensor(tensor.name, tensor.dtype, tensor.shape, finite=False, producer=tensor.producer)
        self._used[tensor] = None
        if not tensor.finite:
            self._operands.checks.submit([(tensor, native)], lambda held: self._builder.keep_result(tensor, held))
        return tensor

    def use_last_bad(self) -> bool:
        """For a pass that was ended because of what it had just made. Returns whether it had made anything bad."""
        self._operands.checks.flush()
        bad = next((tensor for tensor in reversed(self._builder.run.tensors) if tensor.finite is False), None)
        if bad:
            self._used[bad] = None
        return bad is not None

    def use_loss(self, native: torch.Tensor) -> None:
        maker = self._operands.tensor(native).producer
        if maker and maker.node.kind is OpKind.MULTIPLY and (self.scales_loss or self._has_scale(maker)):
            # The scale may overflow the loss too.
            self.scales_loss = True
            self._used[maker.inputs[0]] = None
        else:
            self.scales_loss |= maker is None and _was_scaled_unseen(native)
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
            self._builder.keep_result(tensor, gradient)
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
        taken: Taken = {}
        for tensor in execution.inputs:
            self._take(tensor, execution, taken)
        outputs, kind = execution.outputs, execution.node.kind
        bad = [tensor for tensor in outputs[:1] if tensor.finite is False and not _is_weight(tensor)]
        phase = execution.node.phase
        by_hand = phase is Phase.OPTIMIZER and self._operands.optimizer is None
        computes = (phase is Phase.FORWARD or by_hand) and kind is not OpKind.CONSTANT
        # Cutting up data that holds a NaN makes no result of it.
        passes_on = kind in (*MOVING_KINDS, OpKind.CAST, OpKind.SELECT)
        if computes and bad and (not passes_on or (taken and len(outputs) == 1)):
            self._loosen(bad[0], taken)

    def _loosen(self, tensor: Tensor, taken: Taken) -> None:
        if len(self._unconsumed_nonfinite) >= _MOST_LOOSE:
            self._forget(next(iter(self._inner)) if self._inner else next(reversed(self._unconsumed_nonfinite)))
        self._unconsumed_nonfinite[tensor] = taken
        if self.inside_module:
            self._inner.add(tensor)

    def _forget(self, tensor: Tensor) -> None:
        self._unconsumed_nonfinite.pop(tensor, None)
        self._inner.discard(tensor)

    def _take(self, tensor: Tensor, reader: Execution, taken: Taken) -> None:
        if tensor in self._unconsumed_nonfinite:
            # Only one call's ops can be undone, and in a loop that same call would nest without end.
            nested = self._unconsumed_nonfinite[tensor] if _made_by_same_call(tensor, reader) else {}
            taken[tensor] = nested if _depth(nested) < _LONGEST_TEST else {}
            self._forget(tensor)
        for alias in tensor.aliases if self._unconsumed_nonfinite and tensor.finite is False else ():
            self._take(alias.tensor, reader, taken)

    def _undo_part_of_test(self, tensor: Tensor, test: Execution) -> None:
        """isfinite and isclose begin with arithmetic, which must neither consume a tensor nor count as a result."""
        if tensor in self._unconsumed_nonfinite and _made_by_same_call(tensor, test):
            taken = self._unconsumed_nonfinite[tensor]
            self._forget(tensor)
            for each, its_taken in taken.items():
                self._loosen(each, its_taken)
                self._undo_part_of_test(each, test)

    def settle(self, count_loose: bool, last: bool, raised: bool) -> None:
        """Fill in the run's results. `last` says that no later op can consume what is still loose."""
        self._operands.checks.flush()
        updated = self._updated_weights()
        used = [*self._used, *self._gradients.values()]
        for tensor in list(self._unconsumed_nonfinite):
            assert isinstance(tensor, TorchTensor)
            if tensor in self._used or (tensor.memory.writes and not tensor.is_current()):
                self._forget(tensor)
            elif last or tensor.memory() is None:
                if raised or (count_loose and tensor not in self._inner):
                    used.append(tensor)
                self._forget(tensor)
        if self.scales_loss and all(tensor.finite is not False for tensor in updated):
            used = self._without_scaled_overflow(used)
        self._builder.run.results = list(dict.fromkeys([*used, *updated]))
        self._used, self._gradients, self._replaced, self.tainted = {}, {}, {}, False

    def use_replaced(self, weights: Iterable[torch.Tensor]) -> None:
        """Find updates that are not in place: `self.mean = 0.9 * self.mean + ...`, or through a view."""
        for native in weights if self.tainted else ():
            if self._operands.storages.locate(native)[0].current:
                tensor = self._operands.tensor(native)
                if tensor.finite is False and (tensor.producer or tensor.version):
                    self._replaced[tensor] = None
                    self._builder.keep_result(tensor, native)

    def _updated_weights(self) -> list[Tensor]:
        written = [tensor for tensor in self._operands.written_weights.values() if tensor.is_current()]
        for tensor in written:
            if tensor.finite is False:
                self._builder.keep_result(tensor, tensor.native())
        self._operands.written_weights = {}
        return [*written, *(tensor for tensor in self._replaced if tensor.is_current())]

    def _without_scaled_overflow(self, used: list[Tensor]) -> list[Tensor]:
        kept = [tensor for tensor in used if not _spoiled_in_backward(tensor)]
        if len(kept) < len(used):
            self._builder.run.notice("Scaled gradients overflowed and no weight took them, which is no fault.")
        return kept


def _was_scaled_unseen(loss: torch.Tensor) -> bool:
    """For a loss made outside any wrapped call, of which only autograd knows."""
    node = loss.grad_fn
    if node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
        return False
    factor = torch.as_tensor(node._saved_other)
    return bool(factor.numel() == 1 and abs(factor.item()) >= _SMALLEST_LOSS_SCALE)


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, TorchTensor) and tensor.memory.is_weight


def _depth(taken: Taken) -> int:
    return 1 + max(map(_depth, taken.values()), default=0)


def _spoiled_in_backward(tensor: Tensor) -> bool:
    makers = (each.producer for each in nonfinite_ancestry([tensor]))
    return any(maker and maker.node.phase is Phase.BACKWARD for maker in makers)


def _made_by_same_call(tensor: Tensor, reader: Execution) -> bool:
    first, second = tensor.producer and tensor.producer.node.stack, reader.node.stack
    if not (isinstance(first, RawStack) and isinstance(second, RawStack) and tensor.producer):
        return False
    return 0 < reader.position - tensor.producer.position < _LONGEST_TEST and first.site() == second.site()
