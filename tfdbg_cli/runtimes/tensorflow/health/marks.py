"""Notes, while a function is traced, which of its tensors the health figures come from.

Tensors are noted by name, so that the notes keep no graph alive.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from weakref import WeakKeyDictionary, ref

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow.internals import EagerTensor, Handle


@dataclass(frozen=True)
class GradientMark:
    variable: ref[Handle]
    values: str | None  # None if it was not made in the tape's graph
    indices: str | None = None  # the rows that the values belong to, if the gradient is sparse


@dataclass
class Marks:
    """Those of one graph. If it has several tapes, as a GAN's step does, the loss is the first one's."""

    loss: str | None = None
    unscaled: dict[str, str] = field(default_factory=dict)  # the loss behind each scaled loss
    gradients: list[GradientMark] = field(default_factory=list)
    rates: list[str | ref[Handle]] = field(default_factory=list)  # a schedule's result, or a variable


_marks: WeakKeyDictionary[tf.Graph, Marks] = WeakKeyDictionary()


def marks_of(graph: tf.Graph) -> Marks | None:
    return _marks.get(graph)


def loss_ops(graph: tf.Graph) -> list[tf.Operation]:
    """The op that makes the graph's loss, if it has one. TensorFlow does not run it unless something reads the loss."""
    marks = marks_of(graph)
    return [graph.get_tensor_by_name(marks.loss).op] if marks and marks.loss else []


def is_handle(source: object) -> bool:
    return isinstance(source, EagerTensor) and source.dtype is tf.resource


def mark_gradients(
    targets: Sequence[tf.Tensor], sources: Sequence[tf.Tensor], gradients: Sequence[tf.Tensor | tf.IndexedSlices | None]
) -> None:
    pairs = [pair for pair in zip(sources, gradients, strict=True) if is_handle(pair[0]) and pair[1] is not None]
    if not pairs:
        return
    marks = _current()
    if not marks.gradients and len(targets) == 1 and targets[0].shape.rank == 0:
        marks.loss = _name_of(targets[0])
    for handle, gradient in pairs:
        if not isinstance(gradient, tf.IndexedSlices):
            marks.gradients.append(GradientMark(ref(handle), _name_of(gradient)))
        elif indices := _name_of(gradient.indices):
            marks.gradients.append(GradientMark(ref(handle), _name_of(gradient.values), indices))
        else:
            marks.gradients.append(GradientMark(ref(handle), None))


def mark_scaling(loss: object, scaled: object) -> None:
    if (before := _name_of(loss)) and (after := _name_of(scaled)) and before != after:
        _current().unscaled[after] = before


def mark_rate(rate: object) -> None:
    """`rate` is a tensor or a variable's handle."""
    if mark := ref(rate) if is_handle(rate) else _name_of(rate):
        _current().rates.append(mark)


def _current() -> Marks:
    return _marks.setdefault(tf.compat.v1.get_default_graph(), Marks())


def _name_of(tensor: tf.Tensor) -> str | None:
    is_here = tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph()
    return tensor.name if is_here else None
