"""A graph that a compiler captured, and the listener through which `diff` hears of each one that is called."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.model import Node, Tensor
from tfdbg_cli.trace.run import Runtime
from tfdbg_cli.trace.values import Value

COMPILED_CODE = "compiled code"  # the `Unseen.part` of compiled code that was not run or not compared


@dataclass(frozen=True, eq=False)
class Outcome:
    """One value that a graph gives: an output, a tensor that it wrote to, or a gradient."""

    name: str
    eager: Value
    compiled: Value
    exact: Callable[[], Value | None] = lambda: None  # computes it in float64, if the graph can be run that way
    maker: Node | None = None
    is_gradient: bool = False


class CapturedGraph(ABC):
    """One call of a compiled graph, with copies of its inputs. Running it again changes nothing in the program."""

    runtime: Runtime
    label: str  # the module or function that was compiled
    compiler: str  # as in "under XLA"
    nodes: Sequence[Node]  # in running order
    dtypes: Collection[str] = ()  # those that it computes in
    is_whole_call = False  # it is the Python call around the graphs that came just before it, and has no inside

    @abstractmethod
    def outcomes(self, backward: bool) -> Sequence[Outcome]:
        """What the whole graph gives or, with `backward`, its inputs' gradients if it has a separate backward pass."""

    @abstractmethod
    def outcomes_of_first(self, count: int, backward: bool) -> Sequence[Outcome]:
        """The same for a graph of only the first nodes, compiled anew. It gives what the later nodes would read."""

    @abstractmethod
    def operands(self, node: Node) -> Sequence[Tensor]:
        """A node's inputs when the graph runs op by op."""


class Listener(Protocol):
    def called(self, graph: CapturedGraph) -> None:
        """The program has called a compiled graph. The graph can be run only until this returns."""

    def missed(self, unseen: Unseen) -> None:
        """Some compiled code cannot be compared."""


_listeners: list[Listener] = []


def active_listener() -> Listener | None:
    return _listeners[-1] if _listeners else None


@contextmanager
def listening(listener: Listener) -> Iterator[None]:
    _listeners.append(listener)
    try:
        yield
    finally:
        _listeners.remove(listener)
