"""Ties each op of the backward pass to the forward op that it differentiates."""

import threading
from collections import deque
from collections.abc import Iterable, Iterator
from dataclasses import replace
from types import FrameType
from weakref import WeakSet

import torch

from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.capture.ops import Call
from tfdbg_cli.runtimes.torch.internals import (
    ENGINE,
    AutogradNode,
    custom_forward_code,
    next_sequence_number,
    sequence_number_of,
)
from tfdbg_cli.trace.model import Execution, Node, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack
from tfdbg_cli.trace.source import is_user_file

_BACKWARD = Phase.BACKWARD
_REMEMBERED_RUNS = 64
_MOST_NODES_OF_ONE_OP = 8
_STORING_KERNELS = ("detach", "clone", "new_empty_strided")


class _Thread(threading.local):
    def __init__(self) -> None:
        self.peers: WeakSet[BackwardTracer] = WeakSet()  # one pass may go through several wrapped modules


_thread = _Thread()


class BackwardTracer:
    """Makes the nodes of the backward pass.

    Autograd numbers its nodes in sequence. After every op, call `note` or `skip`, so that each number is matched
    with the forward op that it belongs to.
    """

    def __init__(self, operands: Operands) -> None:
        self._operands = operands
        self._builder = operands.builder
        self._sequence = next_sequence_number()
        self._forward: dict[int, Execution] = {}  # by the sequence number of its autograd node
        self._used: set[int] = set()
        self._earlier: deque[dict[int, Node]] = deque(maxlen=_REMEMBERED_RUNS)
        self._stack: RawStack | None = None
        self._current: AutogradNode | None = None
        self._op = self._prefix = self._gradient = ""
        self._node: Node | None = None
        self._outputs: list[Tensor] = []
        self.leaf: torch.Tensor | None = None  # whose gradient is being stored
        self.leaves: dict[int, torch.Tensor] = {}  # all that got a gradient in this run
        self.creates_graph = False
        _thread.peers.add(self)

    def note(self, execution: Execution) -> None:
        """Match this op with the autograd nodes made since the last one: autograd makes them just before the call."""
        now = next_sequence_number()
        if now != self._sequence:
            for number in range(max(self._sequence, now - _MOST_NODES_OF_ONE_OP), now):
                self._forward[number] = execution
            self._sequence = now

    def skip(self) -> None:
        """Leave out the autograd nodes of ops that are not in the trace."""
        self._sequence = next_sequence_number()

    def node(self, grad_node: AutogradNode, call: Call) -> Node:
        """The node of a backward op. `grad_node` is None in a callback at the end of the pass, such as DDP's."""
        if grad_node is None:
            self._current = self._node = self.leaf = None
            self._prefix, self._outputs = "backward/", []
        elif grad_node is not self._current:
            self._enter(grad_node)
        op, forward = call.op, self._node
        call.extra = op.as_kernel
        name = self._builder.unique(self._prefix + op.short_name)
        op_name = op.name if op.is_collective or grad_node is None else self._op
        node = Node(name, op_name, op.kind, (), (), call, None, _BACKWARD, self._stack, forward)
        if forward:
            node.scope_entries = forward.scope_entries
        return node

    def _enter(self, grad_node: AutogradNode) -> None:
        self._current = grad_node
        self._op = grad_node.name().rpartition("::")[2]
        self._node, self._outputs, self.leaf = None, [], None
        if self._op == "AccumulateGrad":
            leaf = self.leaf = self.leaves[id(grad_node.variable)] = grad_node.variable
            self._gradient = self._operands.name_of(leaf) + ".grad"
            self._prefix = f"backward/{self._gradient}/"
            if leaf.grad is not None:
                self._operands.name(leaf.grad, self._gradient, Role.GRADIENT)
            return
        # For a write through a view, autograd makes a CopySlices node just after the op's own.
        number = sequence_number_of(grad_node) - (self._op == "CopySlices")
        self._used.add(number)
        if execution := self._forward.get(number):
            self._node, self._outputs = execution.node, list(execution.outputs)
        else:
            earlier = (nodes for peer in _thread.peers for nodes in reversed(peer._earlier))
            self._node = next((nodes[number] for nodes in earlier if number in nodes), None)
        if self._node and isinstance(grad_node, torch.autograd.function.BackwardCFunction):
            self._node, self._outputs = self._function_node(self._node, grad_node), []
        self._prefix = f"{self._node.name}.backward/" if self._node else f"backward/{self._op}/"

    def failed_node(self, grad_node: AutogradNode) -> Node:
        """The node for an autograd node that raised before it called any op."""
        self._enter(grad_node)
        name = self._builder.unique(self._prefix.removesuffix("/"))
        return Node(name, self._op, phase=_BACKWARD, stack=self._stack, forward=self._node)

    def _function_node(self, first: Node, grad_node: AutogradNode) -> Node:
        """A custom Function's forward op is its `apply`, not the first op inside it."""
        stack = first.stack if isinstance(first.stack, RawStack) else RawStack()
        forward = custom_forward_code(grad_node)
        index = next((index + 2 for index in range(0, len(stack), 2) if stack[index] is forward), 0)
        op = self._op.removesuffix("Backward")
        name = first.name[: first.name.rfind("/") + 1] + op
        return replace(first, name=name, op=op, kind=OpKind.OTHER, attributes={}, stack=RawStack(stack[index:]))

    def credit_hook(self, node: Node, caller: FrameType) -> None:
        """If the user's gradient hook called this op, give it the hook's line, since it has no forward op."""
        frame: FrameType | None = caller
        if isinstance(self._current, torch.autograd.function.BackwardCFunction):
            return
        while frame and frame.f_code is not ENGINE and frame.f_code.co_name != "__torch_dispatch__":
            if is_user_file(frame.f_code.co_filename):
                node.stack, node.forward = capture_stack(caller), None
                return
            frame = frame.f_back

    def stored_name(self, kernel: str) -> str | None:
        """The name of an op's output, if it is becoming a weight's gradient."""
        if self.leaf is None or kernel not in _STORING_KERNELS or self.leaf.grad is not None:
            return None
        return self._builder.unique(self._gradient)

    def tag_incoming(self, inputs: list[Tensor]) -> None:
        """Mark what an autograd node gets from earlier ones as the gradient of its forward op's output."""
        if not self._outputs:
            return
        for tensor in inputs:
            producer = tensor.producer
            if producer and producer.node.phase is Phase.BACKWARD and producer.node.forward is not self._node:
                output = next((output for output in self._outputs if output.shape == tensor.shape), None)
                if output and tensor.gradient_of is None:
                    tensor.role, tensor.gradient_of = Role.GRADIENT, output

    def tag(self, gradient: Tensor, weight: torch.Tensor) -> None:
        gradient.role, gradient.gradient_of = Role.GRADIENT, gradient.gradient_of or self._operands.tensor(weight)

    def begin(self, creates_graph: bool) -> None:
        self._stack, self.creates_graph = capture_stack(), creates_graph

    def end(self) -> None:
        self._current = self.leaf = None

    def end_run(self) -> None:
        """Keep the nodes of ops that a later run may still differentiate. Nodes hold no tensors."""
        waiting = {number: execution.node for number, execution in self._forward.items() if number not in self._used}
        if waiting:
            self._earlier.append(waiting)
        self._forward, self._used, self.leaves = {}, set(), {}
        self._node, self._outputs = None, []
        self.end()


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
