"""Ties each op of the backward pass to the forward op that it differentiates."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from types import FrameType
from weakref import WeakSet

import torch

from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Op
from tfdbg_cli.runtimes.torch.internals import (
    ACCUMULATE_GRAD,
    ENGINE,
    AutogradNode,
    custom_forward_code,
    next_sequence_number,
    sequence_number_of,
)
from tfdbg_cli.trace.model import Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.source import Frame, is_user_file

_BACKWARD = Phase.BACKWARD
_CUSTOM_BACKWARD = torch.autograd.function.BackwardCFunction
_REMEMBERED_RUNS = 64
_MOST_NODES_OF_ONE_OP = 8
_STORING_KERNELS = ("detach", "clone", "new_empty_strided")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.peers: WeakSet[BackwardTracer] = WeakSet()  # one pass may go through several wrapped modules


_thread = _Thread()


@dataclass(slots=True)
class Derivative:
    """What the ops of one autograd node share. It holds nothing of the graph, so their nodes can be made later."""

    prefix: str
    op: str | None  # None in a callback at the end of the pass, such as DDP's
    stack: RawStack | None
    forward: Node | None = None
    scope_entries: Callable[[], Sequence[tuple[str, Frame]]] | None = None
    # For the op whose output becomes a weight's gradient: the name of that gradient, and the weight.
    stores: tuple[str, torch.Tensor] | None = None


class BackwardTracer:
    """Makes the nodes of the backward pass.

    Autograd numbers its nodes in sequence. After every op, call `note` or `skip`, so that each number is matched
    with the forward op that it belongs to.
    """

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._builder = operands.builder
        self._sequence = next_sequence_number()
        self._forward: dict[int, Node] = {}  # by the sequence number of its autograd node
        self._forward_outputs: dict[Node, Sequence[Tensor]] = {}
        self.differentiated: set[int] = set()  # the numbers of the autograd nodes that have run an op
        self._earlier: deque[dict[int, Node]] = deque(maxlen=_REMEMBERED_RUNS)
        self.stack: RawStack | None = None
        self._current: AutogradNode | None = None
        self._gradient = ""
        self._derivative = Derivative("backward/", None, None)
        self.leaf: torch.Tensor | None = None  # whose gradient is being stored
        self.leaves: dict[int, torch.Tensor] = {}  # all that got a gradient in this run
        self.creates_graph = False
        _thread.peers.add(self)

    def note(self, node: Node, outputs: Sequence[Tensor] = ()) -> None:
        """Match this op with the autograd nodes made since the last one: autograd makes them just before the call."""
        if self.has_new_numbers():
            self.match(node, self.take_numbers())
            if outputs:
                self._forward_outputs[node] = outputs

    def has_new_numbers(self) -> bool:
        return next_sequence_number() != self._sequence

    def take_numbers(self) -> range:
        """Those of the autograd nodes made since the last op, for an op whose node is to be made later."""
        earlier, self._sequence = self._sequence, next_sequence_number()
        return range(max(earlier, self._sequence - _MOST_NODES_OF_ONE_OP), self._sequence)

    def match(self, node: Node, numbers: range) -> None:
        for number in numbers:
            self._forward[number] = node

    @contextmanager
    def numbers_kept(self) -> Iterator[None]:
        """Keep the newest autograd nodes for the op in hand, while earlier ops join the trace."""
        sequence = self._sequence
        try:
            yield
        finally:
            self._sequence = sequence

    def skip(self) -> None:
        """Leave out the autograd nodes of ops that are not in the trace."""
        self._sequence = next_sequence_number()

    def derivative(self, grad_node: AutogradNode | None, caller: FrameType | None) -> Derivative:
        """What the backward op in hand is a part of. `caller` is the frame that called the op."""
        if grad_node is None:
            self._current = self.leaf = None
            self._derivative = Derivative("backward/", None, self.stack)
        elif grad_node is not self._current:
            self._enter(grad_node)
        # If the user's gradient hook called this op, it gets the hook's line, since it has no forward op.
        if caller and caller.f_code is not ENGINE and self._is_in_hook(caller):
            return replace(self._derivative, stack=capture_stack(caller), forward=None)
        return self._derivative

    def node(self, derivative: Derivative, op: Op) -> Node:
        name = self._builder.unique(derivative.prefix + op.short_name)
        op_name = op.name if op.is_collective or derivative.op is None else derivative.op
        stack, forward, scope_entries = derivative.stack, derivative.forward, derivative.scope_entries
        return Node(name, op_name, op.kind, (), (), op.as_kernel, None, _BACKWARD, stack, forward, scope_entries)

    def _enter(self, grad_node: AutogradNode) -> None:
        self._current, self.leaf = grad_node, None
        if isinstance(grad_node, ACCUMULATE_GRAD):
            leaf = self.leaf = self.leaves[id(grad_node.variable)] = grad_node.variable
            self._gradient = self._operands.name_of(leaf) + ".grad"
            self._derivative = Derivative(f"backward/{self._gradient}/", "AccumulateGrad", self.stack)
            if leaf.grad is not None:
                self._operands.name(leaf.grad, self._gradient, Role.GRADIENT)
        else:
            self._derivative = self.derivative_of(grad_node, self.stack)

    def derivative_of(self, grad_node: AutogradNode, stack: RawStack | None) -> Derivative:
        """For any node but one that stores a gradient. `stack` is that of the call of `backward`."""
        op, number = grad_node.name().rpartition("::")[2], forward_number(grad_node)
        self.differentiated.add(number)
        forward = self._forward.get(number)
        if forward is None:
            earlier = (nodes for peer in _thread.peers for nodes in reversed(peer._earlier))
            forward = next((nodes[number] for nodes in earlier if number in nodes), None)
        if forward is None:
            return Derivative(f"backward/{op}/", op, stack)
        if isinstance(grad_node, _CUSTOM_BACKWARD):
            forward = _function_node(forward, op, grad_node)
        return Derivative(f"{forward.name}.backward/", op, stack, forward, forward.scope_entries)

    def failed_node(self, grad_node: AutogradNode) -> Node:
        """The node for an autograd node that raised before it called any op."""
        self._enter(grad_node)
        failed = self._derivative
        name = self._builder.unique(failed.prefix.removesuffix("/"))
        return Node(name, failed.op or "", phase=_BACKWARD, stack=self.stack, forward=failed.forward)

    def _is_in_hook(self, caller: FrameType) -> bool:
        frame: FrameType | None = caller
        if isinstance(self._current, _CUSTOM_BACKWARD):
            return False
        while frame and frame.f_code is not ENGINE and frame.f_code.co_name != "__torch_dispatch__":
            if is_user_file(frame.f_code.co_filename):
                return True
            frame = frame.f_back
        return False

    def stored_name(self, kernel: str) -> str | None:
        """The name of an op's output, if it is becoming a weight's gradient."""
        if self.leaf is None or kernel not in _STORING_KERNELS or self.leaf.grad is not None:
            return None
        return self._builder.unique(self._gradient)

    def tag_incoming(self, inputs: list[Tensor]) -> None:
        """Mark what an autograd node gets from earlier ones as the gradient of its forward op's output."""
        forward = self._derivative.forward
        outputs = self._forward_outputs.get(forward) if forward else None
        if not outputs:
            return
        for tensor in inputs:
            producer = tensor.producer
            if producer and producer.node.phase is Phase.BACKWARD and producer.node.forward is not forward:
                output = next((output for output in outputs if output.shape == tensor.shape), None)
                if output and tensor.gradient_of is None:
                    tensor.role, tensor.gradient_of = Role.GRADIENT, output

    def tag(self, gradient: Tensor, weight: torch.Tensor) -> None:
        gradient.role, gradient.gradient_of = Role.GRADIENT, gradient.gradient_of or self._operands.tensor(weight)

    def begin(self, creates_graph: bool) -> None:
        self.stack, self.creates_graph = capture_stack(), creates_graph

    def end(self) -> None:
        self._current = self.leaf = None
        self.skip()

    def end_run(self) -> Iterable[Node]:
        """Keep the nodes of ops that a later run may still differentiate, and return them. Nodes hold no tensors."""
        if not (self._forward or self.differentiated or self.leaves):
            return ()
        waiting = {number: self._forward[number] for number in self._forward.keys() - self.differentiated}
        if waiting:
            self._earlier.append(waiting)
        self._forward, self._forward_outputs, self.differentiated, self.leaves = {}, {}, set(), {}
        self._current = self.leaf = None
        return waiting.values()


def forward_number(grad_node: AutogradNode) -> int:
    """For a write through a view, autograd makes a CopySlices node just after the op's own."""
    return sequence_number_of(grad_node) - (type(grad_node).__name__ == "CopySlices")


def _function_node(first: Node, backward_op: str, grad_node: AutogradNode) -> Node:
    """A custom Function's forward op is its `apply`, not the first op inside it."""
    stack = first.stack if isinstance(first.stack, RawStack) else RawStack()
    forward = custom_forward_code(grad_node)
    index = next((index + 2 for index in range(0, len(stack), 2) if stack[index] is forward), 0)
    op = backward_op.removesuffix("Backward")
    name = first.name[: first.name.rfind("/") + 1] + op
    return replace(first, name=name, op=op, kind=OpKind.OTHER, attributes={}, stack=RawStack(stack[index:]))


def graph_behind(roots: Iterable[torch.Tensor]) -> Iterator[AutogradNode]:
    """The autograd nodes behind some tensors, nearest first."""
    nodes = list(dict.fromkeys(root.grad_fn for root in roots if root.grad_fn))
    seen = set(nodes)
    for node in nodes:  # the list grows as we go
        yield node
        for source, _ in node.next_functions:
            if source is not None and source not in seen:
                seen.add(source)
                nodes.append(source)
