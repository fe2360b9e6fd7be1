"""Shows the inside of a small graph, such as a compiled function, as part of the eager run that called it."""

from collections.abc import Mapping

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.trace.model import Tensor


class InlineTracer(Tracer):
    """The run cannot go back, so a tensor can be edited only until it is released."""

    def __init__(self, builder: RunBuilder, variables: Mapping[str, Tensor] | None = None) -> None:
        """`variables` are as the graph finds them: its writes count on from their versions."""
        is_heard = builder.reporting and builder.started
        super().__init__(builder.run, builder.plan, builder.observer if is_heard else None)
        self._writes.update({name: tensor.version for name, tensor in (variables or {}).items()})

    def _made(self, tensor: Tensor) -> None:
        super()._made(tensor)
        tensor.finite = not tensor.is_nonfinite()
        tensor.write = _leave_to_its_readers

    def release(self, tensor: Tensor) -> None:
        if tensor.write is _leave_to_its_readers:
            tensor.write = None
        super().release(tensor)


def _leave_to_its_readers(value: object) -> None:
    """They take the tensor's `held`."""
