"""The dispatch mode, through which every op of the watched thread passes on its way to its kernel."""

import sys
import time
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode, _get_current_dispatch_mode

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.torch.capture.executions import Capture, OpInputs
from tfdbg_cli.runtimes.torch.capture.names import has_own_dispatch, is_readable, is_tracing
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.special import await_collective, group_of, outputs_of, pieces_of
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.profiler import count_flops
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.torch.training.backward import ENGINE
from tfdbg_cli.runtimes.torch.training.steps import Stage
from tfdbg_cli.trace.model import Execution, Node, Phase, Role
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack

HIGHER_ORDER_NOTICE = "The ops inside {} ran unwatched."

_current_autograd_node = torch._C._current_autograd_node
_modes_below = torch._C._len_torch_dispatch_stack
_OPS: dict[int, Op] = {}  # by the overload's identity, which hashes faster than the overload
_NO_KEYWORDS: dict[str, Any] = {}
_MOST_SHARED_STACKS = 20_000
_ONLY_STORE = {*MOVING_KINDS, OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.RANDOM, OpKind.CAST}

Prepared = list[tuple[Node, OpInputs, str | None]]  # with the name of its output, if that is not the node's


class Mode(TorchDispatchMode):
    supports_higher_order_operators = True

    def __init__(self, tracer: ThreadTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._builder = tracer.builder
        self._capture = Capture(tracer.operands, tracer.results.note)
        self._stacks: dict[Hashable, RawStack] = {}
        self._is_setup = self._is_free = False

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # nothing is compiled while we watch, and skipping it would import it

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or _NO_KEYWORDS
        if tracer.busy or (_modes_below() and is_tracing()):
            return func(*args, **kwargs)
        op = _OPS.get(id(func))
        if op is None:
            if not isinstance(func, torch._ops.OpOverload):
                self._builder.run.notice(HIGHER_ORDER_NOTICE.format(func.__name__))
                return func(*args, **kwargs)
            op = _OPS[id(func)] = Op(func)
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass turns this into plain ops, which we do see
        if op.is_ignored:
            return op.run(*args, **kwargs)
        since = time.perf_counter() if tracer.profiler else 0.0
        tracer.busy = True
        try:
            return self._dispatch(op, args, kwargs)
        finally:
            tracer.busy = False
            if since and tracer.profiler:
                tracer.profiler.spent(since)

    def _dispatch(self, op: Op, args: Any, kwargs: Mapping[str, Any]) -> Any:
        tracer, builder = self._tracer, self._builder
        try:
            prepared = self._prepare(op, op.flatten(args, kwargs) if kwargs else args)
        except Exception as error:
            builder.give_up(error)
            prepared = None
        if not prepared:
            returned = op.run(*args, **kwargs)
            if self._is_setup:
                tracer.safely(self._check_setup, op, op.flatten(args, kwargs), returned)
            if not op.is_event:
                tracer.backward.skip()
            return returned
        profiler = tracer.profiler
        try:
            returned = profiler.call(op, args, kwargs) if profiler else op.run(*args, **kwargs)
        except Exception as error:
            tracer.safely(self._failed, prepared, error)
            raise
        try:
            if op.is_special:
                self._record_pieces(op, prepared, returned)
                return returned
            node, reading, name = prepared[0]
            single = type(returned) is torch.Tensor
            made = [returned] if single else tensors_in(returned) or list(reading.written)
            execution = self._record(node, reading, made, name)
            if profiler:
                execution.flops = count_flops(op, args, kwargs, returned)
            if op.is_view and made:  # which the user may have replaced
                return made[0] if single else type(returned)(made) if isinstance(returned, list | tuple) else returned
        except Exception as error:
            builder.give_up(error)
        return returned

    def _prepare(self, op: Op, args: Sequence[Any]) -> Prepared | None:
        """None if the op is not to be recorded."""
        tracer, builder, self._is_setup = self._tracer, self._builder, False
        grad_node = _current_autograd_node() if tracer.in_backward else None
        # With gradients on, it is a checkpoint that runs its forward ops again.
        is_backward = tracer.in_backward and (tracer.backward.creates_graph or not torch.is_grad_enabled())
        if op.is_event and not self._is_recorded(op, args, grad_node if is_backward else None):
            return None
        tracer.steps.ops += 1
        in_optimizer = tracer.optimizer_stack is not None and not tracer.in_closure
        self._is_free = not (tracer.depth or tracer.in_backward or in_optimizer)
        if self._is_free:
            return self._prepare_free(op, args)
        if not builder.watching:
            return None
        prepared: Prepared = []
        for piece, its_args in pieces_of(op, args) if op.is_special else ((op, args),):
            reading, name = self._capture.read(piece, its_args), None
            if is_backward:
                node = tracer.backward.node(grad_node, reading.call)
                if (caller := sys._getframe(3)).f_code is not ENGINE:
                    tracer.backward.credit_hook(node, caller)
                if tracer.backward.leaf is not None:
                    name = tracer.backward.stored_name(op.kernel)
                elif builder.reporting:
                    tracer.backward.tag_incoming(reading.inputs)
            elif in_optimizer:
                node = self._optimizer_node(reading)
            else:
                node = builder.node(piece.short, op.name, piece.kind, self._stack())
                node.attributes = reading.call
            prepared.append((node, reading, name))
        return prepared

    def _is_recorded(self, op: Op, args: Sequence[Any], grad_node: Any) -> bool:
        """For the few ops that tell us something besides their outputs."""
        tracer = self._tracer
        if op.kernel == "_local_scalar_dense":
            tracer.read_out(args[0])
            return False
        if op.kernel in ("detach", "alias"):
            # The same memory in the same layout is the same tensor, unless it is becoming a weight's gradient.
            return grad_node is not None and grad_node.name().endswith("AccumulateGrad")
        if op.kernel == "lift_fresh":
            # torch.from_numpy lends memory, and what that holds is data, not a literal of the program's.
            return bool(args[0].untyped_storage().resizable())
        if op.kernel == "_amp_update_scale_":
            tracer.steps.stage = Stage.UPDATED
        elif tracer.steps.stage is Stage.BACKWARD:
            tracer.cleared_gradients |= any(
                leaf.grad is each for each in tensors_in(args[0])[:1] for leaf in tracer.backward.leaves.values()
            )
        return True

    def _stack(self) -> RawStack:
        stack = capture_stack(sys._getframe(4))
        if not self._builder.reporting:
            return stack
        # A recording resolves each distinct stack once.
        if len(self._stacks) > _MOST_SHARED_STACKS:
            self._stacks.clear()
        return self._stacks.setdefault(stack.site(), stack)

    def _optimizer_node(self, reading: OpInputs) -> Node:
        tracer, op = self._tracer, reading.call.op
        kind = type(tracer.operands.optimizer)
        stack = tracer.optimizer_stack if kind.__module__.startswith("torch.") else capture_stack()
        node = self._builder.node(f"{kind.__name__}/{op.short}", op.name, op.kind, stack)
        node.attributes, node.phase = reading.call, Phase.OPTIMIZER
        return node

    def _prepare_free(self, op: Op, args: Sequence[Any]) -> Prepared | None:
        """For an op outside any module, backward pass and optimizer."""
        tracer, builder, steps = self._tracer, self._builder, self._tracer.steps
        stack = capture_stack(sys._getframe(4))
        site = stack.site(), id(op)
        natives = tensors_in([args[place] for place in op.reads if place < len(args)])
        if not all(map(is_readable, natives)):
            return None
        self._is_setup = tracer.sites.is_setup(site, stack)
        if self._is_setup and not self._matters_in_setup(op, args, natives):
            return None
        builds_graph = torch.is_grad_enabled() and any(native.requires_grad for native in natives)
        if tracer.in_script and not self._is_setup:
            if not tracer.in_closure and steps.ends_at_op(site, self._continues(op, args, builds_graph)):
                tracer.finish()
            if not (builder.started or tracer.has_models) and natives:
                tracer.start("top-level code")
            steps.saw_op(site)
        updates = steps.stage in (Stage.BACKWARD, Stage.UPDATED) and not builds_graph and self._updates(op, natives)
        if not builder.watching:
            return None
        prepared: Prepared = []
        for piece, its_args in pieces_of(op, args) if op.is_special else ((op, args),):
            reading = self._capture.read(piece, its_args)
            by_site = tracer.in_script and not thread_scopes.prefix
            name = tracer.sites.name(site, piece.short) if by_site else piece.short
            node = builder.node(name, op.name, piece.kind, stack)
            node.attributes, node.phase = reading.call, Phase.OPTIMIZER if updates else Phase.FORWARD
            prepared.append((node, reading, None))
        return prepared

    def _check_setup(self, op: Op, args: Sequence[Any], returned: Any) -> None:
        """Arithmetic that builds a model is recorded after all if it has made a NaN or an Inf."""
        builder, made = self._builder, tensors_in(returned)
        if op.kind in _ONLY_STORE or op.writes or op.is_special or not builder.watching:
            return
        if not all(builder.reader.finite(each) for each in made if is_readable(each) and each.is_floating_point()):
            reading = self._capture.read(op, args)
            node = builder.node(op.short, op.name, op.kind, capture_stack())
            node.attributes = reading.call
            self._capture.made(node, reading, made, None, None)

    def _matters_in_setup(self, op: Op, args: Sequence[Any], natives: Sequence[torch.Tensor]) -> bool:
        """Building a model is left out, unless it passes a NaN or an Inf on."""
        storages = self._tracer.operands.storages
        if any((known := storages.known(native)) and known.finite is False for native in natives):
            return True
        for native in tensors_in([args[place] for place in op.writes if place < len(args)]):
            storages.locate(native)[0].forget()
        return False

    def _continues(self, op: Op, args: Sequence[Any], builds_graph: bool) -> bool:
        if self._tracer.steps.stage not in (Stage.RESTING, Stage.UPDATED):
            return True
        natives = tensors_in(args)
        if builds_graph and any(native.is_leaf and native.requires_grad for native in natives):
            return False
        if op.writes or (natives and not self._builder.watching):
            return True
        storages = self._tracer.operands.storages
        return any(
            memory.is_weight or _was_computed(memory.current.get(layout))
            for memory, layout in map(storages.locate, natives)
        )

    def _updates(self, op: Op, natives: Sequence[torch.Tensor]) -> bool:
        """Whether an op after the backward pass is part of an update written by hand."""
        tracer, updates = self._tracer, False
        for memory, layout in map(tracer.operands.storages.locate, natives):
            known = memory.current.get(layout)
            maker = known.producer if known else None
            updates |= memory.is_weight or bool(known and known.role is Role.GRADIENT)
            updates |= bool(maker and maker.node.phase is not Phase.FORWARD)
            if memory.is_weight and (op.writes or op.kind in (OpKind.SUBTRACT, OpKind.ADD)):
                tracer.steps.stage = Stage.UPDATED
        return updates

    def _failed(self, prepared: Prepared, error: Exception) -> None:
        node, reading, _ = prepared[0]
        self._tracer.failure = self._capture.failed(node, reading, error)

    def _record_pieces(self, op: Op, prepared: Prepared, returned: Any) -> None:
        if op.is_collective:
            await_collective(op, returned)
            _, reading, _ = prepared[0]
            reading.call.extra = {**(reading.call.extra or {}), **group_of(op, reading.args)}
        for place, (node, reading, name) in enumerate(prepared):
            made = outputs_of(reading.call.op, returned, reading.written, place)
            self._record(node, reading, made, name)

    def _record(self, node: Node, reading: OpInputs, made: list[torch.Tensor], name: str | None) -> Execution:
        tracer = self._tracer
        execution = self._capture.made(node, reading, made, name, tracer.backward.leaf if name else None)
        tracer.backward.note(execution)
        if self._is_free and node.phase is not Phase.BACKWARD:
            for tensor in execution.outputs:
                assert isinstance(tensor, TorchTensor)
                tensor.may_be_weight = not tensor.memory.is_weight
        if tracer.profiler:
            tracer.profiler.computed(execution)
        return execution


def _was_computed(tensor: TorchTensor | None) -> bool:
    return tensor is not None and bool(tensor.producer or tensor.aliases)


@contextmanager
def out_of_the_way(tracer: ThreadTracer) -> Iterator[None]:
    """Take the mode off, for code that acts differently under any mode, even one that does nothing."""
    mode = _get_current_dispatch_mode()
    with ExitStack() as undo:
        if isinstance(mode, Mode):
            mode.__exit__(None, None, None)
            undo.callback(mode.__enter__)
        undo.callback(setattr, tracer, "busy", tracer.busy)
        tracer.busy = True
        yield
