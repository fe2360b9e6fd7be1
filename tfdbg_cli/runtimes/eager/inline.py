"""Shows the inside of a small graph, such as a compiled function, as part of the eager run that called it."""

from collections.abc import Mapping

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.trace.model import Tensor


class InlineTracer(Tracer):
    """The run cannot go back, so a tensor can be edited only until it is released."""

    def __init__(self, builder: RunBuilder, variables: Mapping[str, Tensor] | None = None) -> None:
        """`variables` are their Tensors before the call. The graph's writes go on from those version numbers."""
        is_reported = builder.reporting and builder.started
        super().__init__(builder.run, builder.plan, builder.observer if is_reported else None)
        self._evidence = builder.evidence
        self._writes.update({name: tensor.version for name, tensor in (variables or {}).items()})

    def _made(self, tensor: Tensor) -> None:
        super()._made(tensor)
        tensor.finite = not tensor.is_nonfinite()
        tensor.write = _write_nothing
        if tensor.producer and not tensor.finite:
            self._evidence.note_inline(tensor.producer)

    def release(self, tensor: Tensor) -> None:
        if tensor.write is _write_nothing:
            tensor.write = None
        super().release(tensor)


def _write_nothing(value: object) -> None:
    """An injection needs no write here, because later ops read the tensor's `cached_value` value."""
