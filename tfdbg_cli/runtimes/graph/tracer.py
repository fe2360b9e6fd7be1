"""Builds the trace of a graph as an adapter interprets it node by node."""

from collections import Counter
from collections.abc import Mapping, Sequence

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.trace.control import Observer, Plan
from tfdbg_cli.trace.edits import set_value
from tfdbg_cli.trace.model import Alias, Compute, Execution, Iteration, Mark, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.statistics import Statistics, measure
from tfdbg_cli.trace.values import Value

# The outputs of the nodes that must run only once, by node name and iteration. Later replays reuse them.
Memo = dict[tuple[str, Iteration], Sequence[Value]]

_RUN_ONCE = (OpKind.RANDOM, OpKind.STATEFUL)


class NodeFailed(Exception):
    """A node raised; the runtime's exception is the cause."""


class Tracer:
    """Turns one pass over a graph into a run's executions and tensors, and reports each node to the observer.

    The adapter calls `execute` for each node in order, and `release` when no later node reads a tensor. Until it is
    released, a tensor's value is in memory and includes the user's edits.
    """

    def __init__(
        self,
        run: Run,
        plan: Plan,
        observer: Observer | None = None,
        memo: Memo | None = None,
        overrides: Mapping[str, Value] | None = None,
    ) -> None:
        self.run = run
        self.plan = plan
        self._observer = observer
        self._memo = {} if memo is None else memo
        self._overrides = overrides or {}
        self._live: dict[Tensor, None] = {}  # the tensors not yet released, as an ordered set
        self._writes: Counter[str] = Counter()  # how often each variable has been written
        # An adapter whose values all fit the store may set this: statistics are then taken when first asked for.
        self.defer_statistics = False

    @property
    def nodes(self) -> Sequence[Node]:
        """The nodes to execute: those that `GraphCall.nodes` returned."""
        return self.run.graph.nodes

    def stored(self, name: str) -> Tensor:
        """A feed or a weight."""
        return self.run.feeds.get(name) or self.run.graph.weights[name]

    def execute(
        self,
        node: Node,
        inputs: Sequence[Tensor],
        compute: Compute | None,
        iteration: Iteration = (),
        aliases: Sequence[Sequence[Alias]] | None = None,
        *,
        values: Sequence[Value] | None = None,
        flops: int | None = None,
    ) -> Sequence[Tensor]:
        """Run a node and return its output tensors, which `node.outputs` names. Raises NodeFailed.

        `compute` is called with the inputs' values, unless the outputs' `values` are given. For a loop or a branch, run
        the body first, and pass each output's `aliases` to say which of the body's tensors it is.
        """
        execution = Execution(node, inputs, iteration=iteration, flops=flops)
        if aliases is None and node.kind not in _RUN_ONCE:
            execution.rerun = compute
        try:
            if values is None:
                values = self._compute(execution, compute) if compute else ()
        except Exception as error:
            execution.error = describe_exception(error)
            self.run.add(execution)
            self._report(execution)
            raise NodeFailed(node.name) from error
        execution.outputs = [
            self._tensor(name, value, iteration, aliases[slot] if aliases else ())
            for slot, (name, value) in enumerate(zip(node.outputs, values, strict=True))
        ]
        self.run.add(execution)
        for tensor in execution.outputs:
            self._made(tensor)
        self._report(execution)
        return execution.outputs

    def bind(self, name: str, value: Value, aliases: Sequence[Alias] = (), iteration: Iteration = ()) -> Tensor:
        """Add a tensor that no node made, such as an input of a loop's body."""
        tensor = self._tensor(name, value, iteration, aliases)
        self.run.tensors.append(tensor)
        self._made(tensor)
        return tensor

    def release(self, tensor: Tensor) -> None:
        """Hand a value to the store, which may drop it. This does nothing to a feed, weight or released tensor."""
        if tensor in self._live and tensor.cached_value is not None:
            del self._live[tensor]
            self.run.store.keep(tensor, tensor.cached_value)

    def release_all(self) -> None:
        for tensor in list(self._live):
            self.release(tensor)

    def _compute(self, execution: Execution, compute: Compute) -> Sequence[Value]:
        key = execution.node.name, execution.iteration
        if key in self._memo:
            return self._memo[key]
        values = compute([tensor.value() for tensor in execution.inputs])
        if execution.node.kind in _RUN_ONCE:
            self._memo[key] = values
        return values

    def _tensor(self, name: str, value: Value, iteration: Iteration, aliases: Sequence[Alias]) -> Tensor:
        tensor = tensor_of(self.run.subject, name, value, Role.COMPUTED)
        tensor.iteration, tensor.aliases = iteration, aliases
        edited = self._overrides.get(name)
        if name in self.run.graph.weights:  # a write to a variable
            self._writes[name] += 1
            tensor.version, edited = self._writes[name], None
        if edited is None:
            edited = self.run.edits.get(tensor.key)
        if edited is not None:
            set_value(tensor, edited)
            tensor.marks |= Mark.INJECTED
        self._live[tensor] = None
        return tensor

    def _made(self, tensor: Tensor) -> None:
        """Called for each new tensor, in the order of `run.tensors`."""
        if tensor.producer and tensor.producer.node.kind is OpKind.UNINITIALISED:
            tensor.marks |= Mark.UNINITIALISED
        selects = self.plan.selects
        tensor.listed = selects is None or (tensor.producer is not None and selects(tensor.producer.node, tensor))
        if tensor.listed and not self.defer_statistics:
            tensor.stats = _inherited_statistics(tensor) or measure(tensor.value())

    def _report(self, execution: Execution) -> None:
        if self._observer:
            self._observer.node_finished(self.run, execution)


def tensor_of(call: object, name: str, value: Value, role: Role) -> Tensor:
    """One of a call's tensors, marked if the call gives it in other units than the runtime holds it in."""
    tensor = Tensor.of(name, value, role)
    if name in getattr(call, "dequantized", ()):
        tensor.marks = Mark.DEQUANTIZED
    return tensor


def _inherited_statistics(tensor: Tensor) -> Statistics | None:
    """The input's statistics, if the op only rearranged its elements. Transformers have many such ops."""
    producer = tensor.producer
    if len(tensor.aliases) == 1 and not tensor.marks:
        alias = tensor.aliases[0]
        return alias.tensor.stats if alias.exact and not (alias.take or alias.put) else None
    if not (producer and producer.inputs) or tensor.marks or len(producer.outputs) > 1:
        return None
    stats = producer.inputs[0].stats
    if producer.node.kind is OpKind.RESHAPE:
        return stats
    return stats if producer.node.kind is OpKind.TRANSPOSE and stats and stats.finite else None
