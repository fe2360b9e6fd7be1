"""Decides which of a run's tensors the program used."""

from collections.abc import Callable, Iterable

import torch

from tfdbg_cli.runtimes.torch.capture.op_kinds import TESTS
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Call
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.deferral.backlog import Backlog
from tfdbg_cli.runtimes.torch.training.loss_scale import LossScale, is_nonfinite_from_backward
from tfdbg_cli.trace.model import Execution, Mark, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack

_MOST_UNCONSUMED = 16
_LONGEST_TEST = 16  # the most ops that a call such as isclose is taken to be made of

# Non-finite tensors, each with those that were consumed in making it, by the same Python call.
Consumed = dict[Tensor, "Consumed"]


class Results:
    """Collects a run's results: the tensors in which a NaN or an Inf is a fault. `end_run` gives them to the run.

    They are what the program uses (outputs, the loss, gradients, values that it reads), the weights that it updates,
    and the non-finite tensors that it computes and no op consumes.
    """

    def __init__(self, operands: Operands, backlog: Backlog, is_inside_module: Callable[[], bool]) -> None:
        self._is_inside_module = is_inside_module
        self._operands, self.backlog = operands, backlog
        self._builder = operands.builder
        self._used: dict[Tensor, None] = {}
        self._gradients: dict[int, Tensor] = {}  # by the identity of their weight
        self._replaced: dict[TorchTensor, None] = {}
        self._unconsumed_nonfinite: Consumed = {}
        self._inner: set[Tensor] = set()  # those of them made inside a module, where dropping one is no fault
        self._loss_scale = LossScale()
        self._scaled_losses: list[Tensor] = []
        self.met_nonfinite = False  # whether any op of this run met a non-finite value

    def use(self, native: torch.Tensor) -> Tensor:
        tensor: Tensor = self._operands.recheck(self._operands.tensor(native), native)
        if tensor.marks and Mark.UNINITIALISED in tensor.marks and not self._builder.reader.finite(native):
            tensor = Tensor(tensor.name, tensor.dtype, tensor.shape, finite=False, producer=tensor.producer)
        self._used[tensor] = None
        if tensor.finite is False:
            self._builder.keep_result(tensor, native)
            self._loss_scale.note_read(tensor)
        return tensor

    def use_all(self, natives: Iterable[torch.Tensor]) -> None:
        if self._builder.watching:
            for native in natives:
                self._use_in_turn(native)

    def _use_in_turn(self, native: torch.Tensor) -> None:
        # It is checked again now, since a write that no op shows may have spoiled it.
        if self.backlog.is_open and self._builder.reader.finite(native):
            self.backlog.put_off(self.use, native)
        else:
            self.backlog.catch_up()
            self.use(native)

    def use_compiled(self, tensor: Tensor) -> None:
        """Use a value of the compiled code's, which has no native in the program."""
        self._used[tensor] = None

    def use_last_nonfinite(self) -> bool:
        """Use the newest non-finite tensor, which has stopped the pass. Returns whether there is one."""
        nonfinite = next((tensor for tensor in reversed(self._builder.run.tensors) if tensor.finite is False), None)
        if nonfinite:
            self._used[nonfinite] = None
        return nonfinite is not None

    def note_loss_scaler(self) -> None:
        self._loss_scale.is_known = True

    def use_loss(self, native: torch.Tensor) -> None:
        if self.backlog.is_open and not self._may_be_scaled(native):
            self._use_in_turn(native)
            return
        loss = self._operands.tensor(native)
        if unscaled := self._loss_scale.loss_before_scaling(loss, native):
            # A scale alone may make the loss overflow, so the product counts only if its factor proves to be none.
            self._used[unscaled] = None
            self._scaled_losses.append(loss)
        else:
            self.use(native)

    def _may_be_scaled(self, loss: torch.Tensor) -> bool:
        was_put_off = self.backlog.phase_of(loss, self._operands.storages.peek(loss)[0]) is not None
        return not was_put_off or loss.grad_fn is None or "Mul" in loss.grad_fn.name()

    def use_gradient(self, weight_id: int, gradient: torch.Tensor) -> Tensor:
        """Replaces the weight's earlier gradient, so that what counts is the one that the optimizer gets."""
        tensor = self._gradients[weight_id] = self._operands.tensor(gradient)
        if tensor.finite is False:
            self._builder.keep_result(tensor, gradient)
        return tensor

    def any_nonfinite(self) -> bool:
        return any(tensor.finite is False for tensor in (*self._used, *self._gradients.values()))

    def needs_trace(self) -> bool:
        """Whether the run's ops are needed to settle its results, even if all that they made was finite."""
        return bool(self._unconsumed_nonfinite) or self._loss_scale.is_in_doubt or self.any_nonfinite()

    def may_only_have_overflowed(self) -> bool:
        """Whether the program has a loss scaler, and nothing that it used is non-finite but its gradients."""
        return self._loss_scale.is_known and all(tensor.finite is not False for tensor in self._used)

    def note(self, execution: Execution) -> None:
        """Follow an op that read or made a non-finite value."""
        self.met_nonfinite = True
        call = execution.node.attributes
        if isinstance(call, Call) and call.op.base_name in TESTS:
            self._loss_scale.note_test(execution.inputs)
            for tensor in execution.inputs:
                self._undo_part_of_test(tensor, execution)
            return
        consumed: Consumed = {}
        for tensor in execution.inputs:
            self._consume(tensor, execution, consumed)
        outputs, kind = execution.outputs, execution.node.kind
        nonfinite = [tensor for tensor in outputs[:1] if tensor.finite is False and not _is_weight(tensor)]
        phase = execution.node.phase
        by_hand = phase is Phase.OPTIMIZER and self._operands.optimizer_step.optimizer is None
        computes = (phase is Phase.FORWARD or by_hand) and kind is not OpKind.CONSTANT
        # An op that only slices or moves data with a NaN in it does not make that data a result.
        passes_on = kind in (*MOVING_KINDS, OpKind.CAST, OpKind.SELECT)
        if computes and nonfinite and (not passes_on or (consumed and len(outputs) == 1)):
            self._note_unconsumed(nonfinite[0], consumed)

    def _note_unconsumed(self, tensor: Tensor, consumed: Consumed) -> None:
        if len(self._unconsumed_nonfinite) >= _MOST_UNCONSUMED:
            self._forget(next(iter(self._inner)) if self._inner else next(reversed(self._unconsumed_nonfinite)))
        self._unconsumed_nonfinite[tensor] = consumed
        if self._is_inside_module():
            self._inner.add(tensor)

    def _forget(self, tensor: Tensor) -> None:
        self._unconsumed_nonfinite.pop(tensor, None)
        self._inner.discard(tensor)

    def _consume(self, tensor: Tensor, reader: Execution, consumed: Consumed) -> None:
        if tensor in self._unconsumed_nonfinite:
            # Remember the history only within one Python call, and only so deep: in a loop it would never end.
            nested = self._unconsumed_nonfinite[tensor] if _made_by_same_call(tensor, reader) else {}
            consumed[tensor] = nested if _depth(nested) < _LONGEST_TEST else {}
            self._forget(tensor)
        if self._unconsumed_nonfinite and tensor.finite is False:
            for alias in tensor.aliases:
                self._consume(alias.tensor, reader, consumed)

    def _undo_part_of_test(self, tensor: Tensor, test: Execution) -> None:
        """isfinite and isclose begin with arithmetic, which must neither consume a tensor nor count as a result."""
        if tensor in self._unconsumed_nonfinite and _made_by_same_call(tensor, test):
            consumed = self._unconsumed_nonfinite[tensor]
            self._forget(tensor)
            for source, its_sources in consumed.items():
                self._note_unconsumed(source, its_sources)
                self._undo_part_of_test(source, test)

    def end_run(self, count_unconsumed: bool, last: bool, raised: bool) -> None:
        """Fill in the run's results. `last` says that no later op can consume what is still unconsumed."""
        updated = self._updated_weights()
        used = [*self._used, *self._gradients.values()]
        for tensor in list(self._unconsumed_nonfinite):
            assert isinstance(tensor, TorchTensor)
            if tensor in self._used or (tensor.storage.writes and not tensor.is_current()):
                self._forget(tensor)
            elif last or tensor.storage() is None:
                if raised or (count_unconsumed and tensor not in self._inner):
                    used.append(tensor)
                self._forget(tensor)
        scaled_losses, self._scaled_losses = self._scaled_losses, []
        is_scaled = self._loss_scale.end_run(self._builder.run.executions, used, goes_on=not last)
        if not is_scaled:
            used += [loss for loss in scaled_losses if loss.finite is False]
        elif all(tensor.finite is not False for tensor in updated):
            used = self._without_scaled_overflow(used)
        self._builder.run.results = list(dict.fromkeys([*used, *updated]))
        self._used, self._gradients, self._replaced, self.met_nonfinite = {}, {}, {}, False

    def use_replaced(self, weights: Iterable[torch.Tensor]) -> None:
        """Find updates that are not in place: `self.mean = 0.9 * self.mean + ...`, or through a view."""
        if not self.met_nonfinite:
            return
        for native in weights:
            if self._operands.storages.locate(native)[0].current:
                tensor = self._operands.tensor(native)
                was_computed = tensor.producer and tensor.role is not Role.WEIGHT  # a checkpoint's weight was not
                if tensor.finite is False and (was_computed or tensor.version):
                    self._replaced[tensor] = None
                    self._builder.keep_result(tensor, native)

    def _updated_weights(self) -> list[Tensor]:
        written = self._operands.take_written_weights()
        for tensor in written:
            if tensor.finite is False:
                self._builder.keep_result(tensor, tensor.native())
        checked = [tensor for tensor in written if tensor.finite is not None or not tensor.read_in_part]
        return [*checked, *(tensor for tensor in self._replaced if tensor.is_current())]

    def _without_scaled_overflow(self, used: list[Tensor]) -> list[Tensor]:
        kept = [tensor for tensor in used if not is_nonfinite_from_backward(tensor)]
        if len(kept) < len(used):
            self._builder.run.notice("Scaled gradients overflowed, but updated no weight. That is not a fault.")
        return kept


def _is_weight(tensor: Tensor) -> bool:
    return isinstance(tensor, TorchTensor) and tensor.storage.is_weight


def _depth(consumed: Consumed) -> int:
    return 1 + max(map(_depth, consumed.values()), default=0)


def _made_by_same_call(tensor: Tensor, reader: Execution) -> bool:
    first, second = tensor.producer and tensor.producer.node.stack, reader.node.stack
    if not (isinstance(first, RawStack) and isinstance(second, RawStack) and tensor.producer):
        return False
    return 0 < reader.position - tensor.producer.position < _LONGEST_TEST and first.site() == second.site()
