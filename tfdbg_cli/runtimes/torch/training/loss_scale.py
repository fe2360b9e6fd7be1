"""Tells the overflow that a loss scale expects from a fault, by what the program does with its gradients."""

import math
from collections.abc import Iterable, Sequence

import torch

from tfdbg_cli.runtimes.links import holds_nan, nonfinite_ancestry
from tfdbg_cli.runtimes.torch.internals import saved_factor, unobserved
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind

# These are infinite at 0, and no smaller scale would help.
_KINDS_WITH_POLE = {OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.POWER, OpKind.RSQRT, OpKind.LOG}


class LossScale:
    """Follows one thread's program.

    A factor on the loss may be a scale, or only a weight. It is a scale if a GradScaler applies it, if the program
    divides its gradients by it again, or if it tests gradients that have overflowed and then skips the update.
    """

    def __init__(self) -> None:
        self.is_known = False
        self._factor: float | None = None  # of the open run's loss
        self._may_be_skipped_unseen = self._tested = self._norm_was_read = False

    @property
    def is_in_doubt(self) -> bool:
        """Whether the open run's loss has a factor that its later ops may prove to be a scale."""
        return (self._factor or 0) > 1

    def loss_before_scaling(self, loss: Tensor, native: torch.Tensor) -> Tensor | None:
        """Call as a backward pass begins. None unless the loss is a product with what may be a scale."""
        product = loss.producer
        if product is None:
            self._note_unseen_product(native)
            return None
        if product.node.kind is not OpKind.MULTIPLY or len(product.inputs) != 2:
            return None
        sources = native.grad_fn.next_functions if native.grad_fn else ()
        unscaled, factor = product.inputs[:: -1 if sources and sources[0][0] is None else 1]
        if not self.is_known:
            self._factor = _scalar(factor)
        return unscaled if self.is_known or (self._factor or 0) > 1 else None

    def _note_unseen_product(self, loss: torch.Tensor) -> None:
        """Outside a wrapped call only autograd sees the product, and nothing sees what becomes of the gradients."""
        node = loss.grad_fn
        if self.is_known or node is None or node.name() != "MulBackward0" or node.next_functions[1][0] is not None:
            return
        with unobserved():
            factor = saved_factor(node)
            self._may_be_skipped_unseen = factor.numel() == 1 and factor.item() > 1

    def note_test(self, tensors: Iterable[Tensor]) -> None:
        """The program asks whether these are finite."""
        if self._factor and not self._tested:
            self._tested = any(map(is_nonfinite_from_backward, tensors))

    def note_read(self, tensor: Tensor) -> None:
        """The program reads a number, which it may test in Python, as in `math.isfinite(norm.item())`."""
        if self._factor and not tensor.shape and is_nonfinite_from_backward(tensor):
            self._norm_was_read = True

    def end_run(self, executions: Sequence[Execution], used: Sequence[Tensor], goes_on: bool) -> bool:
        """Whether non-finite gradients of this run are no fault, provided that no weight took them."""
        factor, unseen = self._factor or 0, self._may_be_skipped_unseen
        skipped = factor > 1 and (self._tested or (self._norm_was_read and goes_on))
        self._factor, self._may_be_skipped_unseen, self._tested, self._norm_was_read = None, False, False, False
        if factor > 1 and _unscales(executions, factor):
            self.is_known = True
        if self.is_known or not ((skipped or unseen) and any(map(is_nonfinite_from_backward, used))):
            return self.is_known
        return (unseen and _program_has_scaler()) or _began_as_overflow(used)


def is_nonfinite_from_backward(tensor: Tensor) -> bool:
    producers = (ancestor.producer for ancestor in nonfinite_ancestry([tensor]))
    return any(producer and producer.node.phase is Phase.BACKWARD for producer in producers)


def _scalar(tensor: Tensor) -> float | None:
    value = tensor.value_or_none() if math.prod(tensor.shape) == 1 and "complex" not in tensor.dtype else None
    return None if value is None else float(value.item())


def _unscales(executions: Sequence[Execution], factor: float) -> bool:
    """Whether an op since the backward pass has divided the gradients by the factor."""
    for execution in reversed(executions):
        node = execution.node
        if node.phase is Phase.BACKWARD:
            break
        if node.kind in (OpKind.DIVIDE, OpKind.MULTIPLY) and len(execution.inputs) == 2:
            gradient, operand = execution.inputs
            if node.phase is Phase.OPTIMIZER or gradient.role is Role.GRADIENT:
                wanted = factor if node.kind is OpKind.DIVIDE else 1 / factor
                if math.isclose(_scalar(operand) or 0, wanted, rel_tol=1e-6):
                    return True
    return False


def _began_as_overflow(used: Sequence[Tensor]) -> bool:
    """Whether every NaN and Inf behind these began as a number that was too large, as a scale makes them."""
    for tensor in nonfinite_ancestry(filter(is_nonfinite_from_backward, used)):
        maker = tensor.producer
        if maker is None or any(source.finite is False for source in tensor.sources()):
            continue
        if maker.node.kind in _KINDS_WITH_POLE:
            divisor = maker.inputs[-1 if maker.node.kind is OpKind.DIVIDE else 0].value_or_none()
            if holds_nan(tensor) or divisor is None or not divisor.all():
                return False
    return True


def _program_has_scaler() -> bool:
    variables = (variable for scope in user_variables() for variable in list(scope.values()))
    return any(issubclass(type(variable), torch.amp.GradScaler) and variable.is_enabled() for variable in variables)
