"""Looks back from a tensor to what it was computed from, and names places in a cause's words."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from pathlib import PurePath

from tfdbg_cli.trace.model import Execution, Tensor

_MOST_IN_ONE_CALL = 200  # tensors


def ancestors(roots: Iterable[Tensor], passes: Callable[[Tensor], bool] = lambda tensor: True) -> Iterator[Tensor]:
    """The roots, and then their sources and the sources of those, nearest first. Only sources that pass are taken."""
    pending = deque(dict.fromkeys(roots))
    seen = set(pending)
    while pending:
        tensor = pending.popleft()
        yield tensor
        for source in tensor.sources():
            if source not in seen and passes(source):
                seen.add(source)
                pending.append(source)


def earlier_on_line(execution: Execution) -> Iterator[Execution]:
    """The ops that led to this one from the same line of the program, nearest first.

    One call of a library, such as `logdet`, may run many ops, and they all have the line of that call.
    """
    line = execution.node.location()

    def is_on_line(tensor: Tensor) -> bool:
        return line is not None and (tensor.producer is None or tensor.producer.node.location() == line)

    for tensor in islice(ancestors(filter(is_on_line, execution.inputs), is_on_line), _MOST_IN_ONE_CALL):
        if tensor.producer:
            yield tensor.producer


def name_and_line(execution: Execution) -> str:
    """Such as `encoder/log (train.py:12)`."""
    frame = execution.node.location()
    return execution.node.name + (f" ({PurePath(frame.file).name}:{frame.line})" if frame else "")
