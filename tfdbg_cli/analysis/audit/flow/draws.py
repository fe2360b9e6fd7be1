"""Random draws: what identifies the bits of each, and which of them a training step depends on."""

import hashlib
import math
from dataclasses import dataclass, replace

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import LAYER_KINDS, Flow, size_of, through_all, through_selections
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import Operation, key_of, operation_of, settings_of
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value, widened

CERTAIN = 64.0  # bits: two draws do not agree in so many by chance
_SAMPLE = 2048  # elements


@dataclass(frozen=True)
class Draw:
    """It holds nothing of its run."""

    source: bytes  # equal for draws from one key, or from one state of a generator
    bits: float  # how unlikely it is that another draw has this `source` by chance
    is_keyed: bool
    shape: tuple[int, ...]
    site: object
    place: Place


def is_draw(execution: Execution) -> bool:
    return execution.node.kind is OpKind.RANDOM or operation_of(execution.node) is Operation.KEYED_DRAW


def digest_of(value: Value) -> bytes:
    return hashlib.blake2b(value.reshape(-1)[:_SAMPLE].tobytes(), digest_size=16).digest()


def draw_of(execution: Execution) -> Draw | None:
    """Call while the op's values can be read.

    A generator's state is known by the numbers that it gives, which works on any device and for any generator.
    """
    is_keyed = execution.node.kind is not OpKind.RANDOM
    tensors = key_of(execution) if is_keyed else execution.outputs[:1]
    values = [value for tensor in tensors if (value := tensor.value_or_none()) is not None]
    if not values or len(values) < len(tensors):
        return None
    if not is_keyed and any(source.shape == tensors[0].shape or source.shape[1:] for source in execution.inputs):
        # Its probabilities are the program's, and may be so peaked that equal draws say nothing.
        bits = 0.0 if values[0].dtype.kind in "biu" or _entropy(values[0]) < 4 * values[0].size else CERTAIN
    else:
        bits = CERTAIN if is_keyed else _entropy(values[0])
    source = b"".join(map(digest_of, values))
    return Draw(source, bits, is_keyed, execution.outputs[0].shape, call_site(execution), Place.of(execution))


def _entropy(value: Value) -> float:
    sample = widened(value.reshape(-1)[:_SAMPLE])
    _, counts = np.unique(sample, return_counts=True)
    if sample.dtype.kind == "f" and len(counts) == sample.size and not np.array_equal(sample, sample.round()):
        return 6.0 * sample.size  # even a bfloat16 has that many random bits
    return float(-(counts * np.log2(counts / max(sample.size, 1))).sum())


def _is_no_layer(reader: Execution, tensor: Tensor) -> bool:
    return reader.node.kind not in LAYER_KINDS


def as_used(flow: Flow, draw: Draw, drawn: list[Tensor]) -> Draw:
    """Tell the parts of one draw apart, as when each step shuffles alike and takes the next rows for its batch."""
    size, source = math.prod(draw.shape), draw.source
    for reader, tensor in flow.uses(drawn, _is_no_layer):
        if through_selections(reader, tensor) and size_of(tensor) == size > size_of(reader.outputs[0]):
            starts = [start.value_or_none() for start in reader.inputs[1:]]
            source += repr(settings_of(reader.node)).encode()
            source += b"".join(digest_of(start) for start in starts if start is not None)
    return replace(draw, source=source)


def before_layers(flow: Flow, drawn: list[Tensor]) -> list[Tensor]:
    """What is made from random numbers before a layer reads them."""
    return list(flow.onward(drawn, _is_no_layer))


def next_layers(flow: Flow, drawn: list[Tensor]) -> list[tuple[Execution, Tensor]]:
    """The first layers that read what is made from random numbers, each with the input that it reads."""
    uses = flow.uses(drawn, _is_no_layer)
    return [(reader, tensor) for reader, tensor in uses if reader.node.kind in LAYER_KINDS]


def losses_of(flow: Flow, drawn: list[Tensor]) -> set[Tensor]:
    """The single numbers that the forward pass makes from them by way of a layer, or directly if no layer follows.

    A recomputation has none, since it feeds the backward pass alone.
    """
    start = [layer.outputs[0] for layer, _ in next_layers(flow, drawn)] or drawn
    return {tensor for tensor in flow.onward(start, through_all) if size_of(tensor) == 1}
