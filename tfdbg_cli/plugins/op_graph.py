"""What the plug-ins share: a graph whose ops are run one by one, and a call of such a graph."""

from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, TypeVar

from numpy.typing import NDArray

from tfdbg_cli.plugin import GraphCall, Node, OpKind

Value = NDArray[Any]
Compute = Callable[[Sequence[Value]], Sequence[Value]]
Function = Callable[..., Any]
Result = TypeVar("Result")

_is_own_call = ContextVar("is_own_call", default=False)


@contextmanager
def own_calls() -> Iterator[None]:
    """In this block the runtime is called by tfdbg, or for a run that is being reported already."""
    token = _is_own_call.set(True)
    try:
        yield
    finally:
        _is_own_call.reset(token)


def program_calls_only(replacement: Function) -> Callable[[Function], Function]:
    """A decorator for `patch_function`. The program's calls go to `replacement(original, ...)`, and ours do not."""

    def decorator(original: Function) -> Function:
        def patched(*args: Any, **kwargs: Any) -> Any:
            return original(*args, **kwargs) if _is_own_call.get() else replacement(original, *args, **kwargs)

        return patched

    return decorator


def kinds_by_op(ops_by_kind: Mapping[OpKind, str]) -> dict[str, OpKind]:
    return {op: kind for kind, ops in ops_by_kind.items() for op in ops.split()}


class Names(set[str]):
    """The names that have been given out. Neither runtime promises that a model's names are unique."""

    def claim(self, wanted: str) -> str:
        name, count = wanted, 0
        while name in self:
            count += 1
            name = f"{wanted}_{count}"
        self.add(name)
        return name


@dataclass
class OpGraph:
    nodes: list[Node] = field(default_factory=list)  # in running order
    kernels: dict[str, Compute] = field(default_factory=dict)  # by the node's name
    weights: dict[str, Value] = field(default_factory=dict)
    outputs: dict[str, str] = field(default_factory=dict)  # maps the name of each result to that of its tensor


class OpGraphCall(GraphCall[Result]):
    """A subclass gives the graph, and makes the program's own call."""

    def __init__(self, feed: Mapping[str, Value]) -> None:
        self._feed = feed

    @abstractmethod
    def graph(self) -> OpGraph:
        """Raises a TfdbgError if the graph is not known. The call's results are then checked all the same."""

    def feeds(self) -> Mapping[str, Value]:
        return self._feed

    def nodes(self) -> Sequence[Node]:
        return self.graph().nodes

    def weights(self) -> Mapping[str, Value]:
        return self.graph().weights

    def trace(self, tracer: Any) -> Mapping[str, Any]:
        graph = self.graph()
        last_readers = {name: node for node in graph.nodes for name in (*node.outputs, *node.inputs)}
        results = set(graph.outputs.values())
        made: dict[str, Any] = {}
        for node in graph.nodes:
            inputs = [made.get(name) or tracer.stored(name) for name in node.inputs]
            made.update(zip(node.outputs, tracer.execute(node, inputs, graph.kernels[node.name]), strict=True))
            for name in (*node.inputs, *node.outputs):
                if name in made and last_readers[name] is node and name not in results:
                    tracer.release(made[name])
        return {result: made.get(name) or tracer.stored(name) for result, name in graph.outputs.items()}
