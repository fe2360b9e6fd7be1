"""Which of an eager run's non-finite tensors count as results, beyond those that the program plainly used."""

from collections.abc import Sequence

from tfdbg_cli.trace.model import Execution, Node, Phase, Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.source import is_user_file

_HEALTH_TESTS = ("IsFinite", "IsNan", "IsInf")


def module_outputs(spoiled: Sequence[Tensor], executions: Sequence[Execution]) -> list[Tensor]:
    """Those that a layer or a module made, and that were then read outside any."""
    made = {tensor for tensor in spoiled if tensor.producer and tensor.producer.node.phase is Phase.FORWARD}
    crossing = (
        tensor
        for each in executions
        if each.node.phase is Phase.FORWARD
        for tensor in each.inputs
        if tensor in made and tensor.producer and _in_module(tensor.producer.node) and not _in_module(each.node)
    )
    return list(dict.fromkeys(crossing))


def unread(spoiled: Sequence[Tensor], executions: Sequence[Execution]) -> list[Tensor]:
    """Those that no op read. numpy takes a tensor's memory without our knowledge, so it may have."""
    read = {tensor for execution in executions for tensor in execution.inputs}
    return [tensor for tensor in spoiled if tensor not in read and not tensor.version]


def excuse_skipped_step(results: list[Tensor], executions: Sequence[Execution]) -> None:
    """A loss scaler expects gradients to overflow, and tests them. If it then uses them, the variables will tell."""
    if all(tensor.finite is not False for tensor in results):
        return
    tested = (tensor for each in executions if each.node.op in _HEALTH_TESTS for tensor in each.inputs)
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
    return any(is_user_file(file) or file.endswith("layer.py") for file in calls)
