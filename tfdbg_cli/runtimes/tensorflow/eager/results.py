"""Decides which non-finite tensors count as an eager run's results, besides those that the program plainly used."""

from collections.abc import Sequence

from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.trace.model import Execution, Node, Phase, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.source import is_user_file

_FINITENESS_TESTS = ("IsFinite", "IsNan", "IsInf")


def module_outputs(nonfinite: Sequence[Tensor], executions: Sequence[Execution]) -> list[Tensor]:
    """The tensors that were made inside a layer or a module, and then read outside any."""
    made = {tensor for tensor in nonfinite if tensor.producer and tensor.producer.node.phase is Phase.FORWARD}
    crossing = (
        tensor
        for execution in executions
        if execution.node.phase is Phase.FORWARD
        for tensor in execution.inputs
        if tensor in made and tensor.producer and _in_module(tensor.producer.node) and not _in_module(execution.node)
    )
    return list(dict.fromkeys(crossing))


def unread(nonfinite: Sequence[Tensor], executions: Sequence[Execution]) -> list[Tensor]:
    """The tensors that no op read. They count because numpy can read a tensor's memory without our seeing it."""
    read = {tensor for execution in executions for tensor in execution.inputs}
    return [tensor for tensor in nonfinite if tensor not in read and not tensor.version]


def excuse_skipped_step(results: list[Tensor], executions: Sequence[Execution]) -> None:
    """Remove overflowed gradients and the scaled loss from the results, if the program tested the gradients.

    A loss scaler expects such overflows, and skips the update. If it applies them anyway, the fault shows in the
    variables.
    """
    if all(tensor.finite is not False for tensor in results):
        return
    tested = (
        tensor for execution in executions if execution.node.op in _FINITENESS_TESTS for tensor in execution.inputs
    )
    if any(tensor.finite is False and _follows_gradient(tensor) for tensor in tested):
        results[:] = [
            tensor
            for tensor in results
            if tensor.finite is not False or not (_follows_gradient(tensor) or _is_scaled_loss(tensor))
        ]


def _follows_gradient(tensor: Tensor) -> bool:
    return tensor.producer is not None and tensor.producer.node.phase is not Phase.FORWARD


def _is_scaled_loss(tensor: Tensor) -> bool:
    multiplied = tensor.producer is not None and tensor.producer.node.kind is OpKind.MULTIPLY
    return multiplied and not tensor.shape and all(source.finite for source in tensor.sources())


def _in_module(node: Node) -> bool:
    calls = (frame.file for frame in node.frames() if frame.function.endswith("__call__"))
    return any(is_user_file(file) or file.endswith(internals.KERAS_LAYER_FILE) for file in calls)
