"""Finds which nodes feed which. It follows the executions, and the graph for nodes that have not run."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property

from tfdbg_cli.trace.model import Execution, Node, Phase, Tensor
from tfdbg_cli.trace.run import Run


@dataclass(slots=True)
class Edge:
    """A tensor, and the node at its far end if there is one."""

    name: str
    tensor: Tensor | None = None  # None until it is computed
    node: Node | None = None
    execution: Execution | None = None


@dataclass(slots=True)
class Branch:
    """One line of a tree."""

    edge: Edge
    depth: int
    guides: tuple[bool, ...]  # for each outer ancestor and then for itself, whether a sibling comes later
    repeated: bool = False  # its branches are shown elsewhere
    cut: bool = False  # its branches are past the depth limit


MOST_GUIDES = 10  # deeper lines are numbered, and indented no further


@dataclass
class _Index:
    """The readers of each tensor. It is cached on the run, so only the first command reads every execution."""

    control: bool
    seen: int = 0  # how many executions are indexed
    ran: set[Node] = field(default_factory=set)
    reading: dict[Tensor, list[Execution]] = field(default_factory=dict)
    backward: dict[Node, dict[Node, None]] = field(default_factory=dict)  # by the node that they differentiate
    has_backward_pass: bool = False
    waiting: dict[str, list[Node]] | None = None  # readers that have not run, by a tensor's name

    def catch_up(self, executions: list[Execution]) -> None:
        reading, forward = self.reading, Phase.FORWARD
        for execution in executions[self.seen :]:
            self.ran.add(node := execution.node)
            if node.phase is not forward:
                self.has_backward_pass = True
            if node.forward:
                self.backward.setdefault(node.forward, {})[node] = None
            for tensor in execution.inputs:
                reading.setdefault(tensor, []).append(execution)
                if tensor.aliases and not tensor.producer:
                    for alias in tensor.aliases:
                        reading.setdefault(alias.tensor, []).append(execution)
            if self.control:
                for result in execution.outputs:
                    for alias in result.aliases:
                        reading.setdefault(alias.tensor, []).append(execution)
        if self.seen != len(executions):
            self.seen, self.waiting = len(executions), None


class Dataflow:
    """The edges of one run. Make one for each command, since it does not see executions that are added later.

    With `control`, edges also join a loop or a branch to the nodes in its body that gave its results.
    """

    def __init__(self, run: Run, control: bool = False) -> None:
        self._run, self._control = run, control

    def start(self, subject: Node | Tensor) -> Edge:
        if isinstance(subject, Tensor):
            return Edge(subject.name, subject)
        last = next((execution for execution in reversed(self._run.executions) if execution.node is subject), None)
        return Edge(subject.name, None, subject, last)

    def inputs(self, edge: Edge) -> list[Edge]:
        if edge.execution:
            results = edge.execution.outputs if self._control else ()
            inner = {alias.tensor.name: alias.tensor for tensor in results for alias in tensor.aliases}
            return [_to_producer(tensor) for tensor in (*edge.execution.inputs, *inner.values())]
        if edge.node:
            return [self._to_producer_of(name) for name in edge.node.inputs if name]
        return [_to_producer(alias.tensor) for alias in edge.tensor.aliases] if edge.tensor else []

    def outputs(self, edge: Edge) -> list[Edge]:
        """An edge to each reader, and one with no node for each tensor that nothing reads."""
        if edge.execution:
            made: list[tuple[str, Tensor | None]] = [(tensor.name, tensor) for tensor in edge.execution.outputs]
        elif edge.node:
            made = [(name, None) for name in edge.node.outputs if name]
        else:
            return self.readers(edge.name, edge.tensor)
        edges = []
        for name, tensor in made:
            edges += self.readers(name, tensor) or [Edge(name, tensor)]
        return edges

    def readers(self, name: str, tensor: Tensor | None) -> list[Edge]:
        ran = {execution.node: execution for execution in self._index.reading.get(tensor, ())} if tensor else {}
        waiting = (node for node in self._waiting_readers.get(name, ()) if node not in ran)
        return [Edge(name, tensor, node, ran.get(node)) for node in dict.fromkeys([*ran, *waiting])]

    def backward_nodes(self, node: Node) -> list[Node]:
        return list(self._index.backward.get(node, ()))

    def gradients(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        wanted, run = set(tensors), self._run
        made = (*run.tensors, *run.results) if self._index.has_backward_pass else run.results
        return list(dict.fromkeys(tensor for tensor in made if tensor.gradient_of and tensor.gradient_of in wanted))

    def _to_producer_of(self, name: str) -> Edge:
        found = self._run.named(name)
        return _to_producer(found[-1]) if found else Edge(name, None, self._producers.get(name))

    @cached_property
    def _index(self) -> _Index:
        index: _Index = self._run.indexes.setdefault((_Index, self._control), _Index(self._control))
        index.catch_up(self._run.executions)
        return index

    @cached_property
    def _producers(self) -> dict[str, Node]:
        return {name: node for node in self._run.graph.nodes for name in node.outputs}

    @cached_property
    def _waiting_readers(self) -> dict[str, list[Node]]:
        index = self._index
        if index.waiting is None:
            index.waiting = {}
            for node in self._run.graph.nodes:
                if node not in index.ran:
                    for name in node.inputs:
                        index.waiting.setdefault(name, []).append(node)
        return index.waiting


def _to_producer(tensor: Tensor) -> Edge:
    return Edge(tensor.name, tensor, tensor.producer.node if tensor.producer else None, tensor.producer)


def walk(root: Edge, neighbours: Callable[[Edge], Sequence[Edge]], max_depth: int) -> Iterator[Branch]:
    """Yield the lines of the tree under `root`, depth first.

    Each node is expanded once, at the place where it is nearest to the root. So no node within `max_depth` is missed
    because it was first met further down.
    """
    opened: dict[int, Sequence[Edge]] = {}  # by the id of the edge that opens them
    seen = {root.node or root.tensor}
    level = [root]
    for _ in range(max_depth):
        reached = []
        for edge in level:
            opened[id(edge)] = neighbours(edge)
            for child in opened[id(edge)]:
                if (child.node or child.tensor) not in seen:
                    seen.add(child.node or child.tensor)
                    reached.append(child)
        level = reached
        if not level:
            break
    frontier = set(map(id, level))
    pending = [Branch(root, 0, ())]
    while pending:
        branch = pending.pop()
        children = opened.get(id(branch.edge), ())
        if branch.depth:
            branch.cut = id(branch.edge) in frontier and max_depth > 1 and bool(neighbours(branch.edge))
            is_first = id(branch.edge) in opened or id(branch.edge) in frontier
            branch.repeated = branch.edge.node is not None and not is_first and max_depth > 1
            yield branch
        inherited = branch.guides[: MOST_GUIDES - 1]
        pending += [
            Branch(child, branch.depth + 1, (*inherited, position > 0))
            for position, child in enumerate(reversed(children))
        ]
