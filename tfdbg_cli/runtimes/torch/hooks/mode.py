"""The dispatch mode, through which every op of the watched thread passes on its way to its kernel."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from operator import attrgetter
from types import FrameType
from typing import Any

import numpy as np
import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.steps.events import Update
from tfdbg_cli.runtimes.torch.capture import devices
from tfdbg_cli.runtimes.torch.capture.arrivals import may_launch_kernel
from tfdbg_cli.runtimes.torch.capture.executions import Capture, OpInputs
from tfdbg_cli.runtimes.torch.capture.names import has_own_dispatch, is_readable
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.special import await_collective, group_of, outputs_of, pieces_of
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.internals import (
    ENGINE,
    AutogradNode,
    DispatchMode,
    OpOverload,
    active_mode_count,
    current_autograd_node,
    current_mode,
    is_composite,
    is_inside_custom_function,
    is_tracing,
    run_composite,
)
from tfdbg_cli.runtimes.torch.profiler import count_flops
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.torch.training.detaches import is_written_detach, note_detach
from tfdbg_cli.trace.model import Execution, Node, Phase
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack

_OPS: dict[int, Op] = {}  # by the overload's identity, which hashes faster than the overload
_requires_grad = attrgetter("requires_grad")
_NO_KEYWORDS: dict[str, Any] = {}
_MOST_SHARED_STACKS = 20_000
_STORING_KINDS = {*MOVING_KINDS, OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.RANDOM, OpKind.CAST}

# The executions that an op is about to make: a node, its inputs, and its output's name if that is not the node's.
Prepared = list[tuple[Node, OpInputs, str | None]]


def unseen_inside(higher_order_op: str) -> Unseen:
    return Unseen(f"the ops inside {higher_order_op}", f"The ops inside {higher_order_op} ran unwatched.")


class TracingMode(DispatchMode):
    """Runs each op exactly once, with the program's own arguments, and adds it to the tracer's run.

    The op's result or exception reaches the program unchanged, unless the user injects. An exception in our own code
    never does: the builder gives up on the run. `caller` is always the Python frame that called the op.
    """

    def __init__(self, tracer: ThreadTracer) -> None:
        super().__init__()
        self._tracer = tracer
        self._builder = tracer.builder
        self._capture = Capture(tracer.operands, tracer.results.note)
        self._stacks: dict[Hashable, RawStack] = {}
        self._settings_read_in: RawStack | None = None  # the optimizer's step in which these were read
        self._nonfinite_settings: dict[str, str] = {}
        self._is_setup = self._is_top_level = False  # these describe the op in hand

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self._tracer, kwargs or _NO_KEYWORDS
        if tracer.busy or (active_mode_count() and is_tracing()):
            return func(*args, **kwargs)
        op = _OPS.get(id(func))
        if op is None:
            if not isinstance(func, OpOverload):
                self._builder.run.missed(unseen_inside(func.__name__))
                return func(*args, **kwargs)
            op = _OPS[id(func)] = Op(func)
        if types and any(map(has_own_dispatch, types)):
            return NotImplemented  # the subclass turns this into plain ops, which we do see
        if op.is_ignored:
            return op.run(*args, **kwargs)
        if tracer.listener and torch.is_inference_mode_enabled() and is_composite(func):
            # Inference mode skips autograd, which turns `linear` or `dropout` into the ops that an audit knows.
            with self:
                return run_composite(func, args, kwargs)
        caller = sys._getframe().f_back  # None when one of torch's own threads calls the op
        if tracer.profiler:
            return tracer.while_busy(self._dispatch, op, args, kwargs, caller)
        tracer.busy = True  # as `while_busy` does, but with no call, since every op pays for it
        try:
            return self._dispatch(op, args, kwargs, caller)
        finally:
            tracer.busy = False

    def _dispatch(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType | None) -> Any:
        tracer, builder = self._tracer, self._builder
        try:
            prepared = self._prepare(op, op.flatten(args, kwargs) if kwargs else args, caller)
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
            if tracer.operands.uses_accelerator:
                devices.wait_for(tensors_in((args, returned)))
        except Exception as error:
            tracer.safely(self._failed, prepared, error)
            raise
        try:
            if op.is_special:
                self._add_pieces(op, prepared, returned)
                return returned
            node, op_inputs, name = prepared[0]
            single = type(returned) is torch.Tensor
            made = [returned] if single else tensors_in(returned) or list(op_inputs.written)
            execution = self._add(node, op_inputs, made, name)
            if (
                op.allocates
                and single
                and caller
                and may_launch_kernel(caller)
                and (op.is_uninitialised or is_inside_custom_function())
            ):
                tracer.operands.allocated(node, returned, caller)
            if profiler:
                execution.flops = count_flops(op, args, kwargs, returned)
            if op.is_view and made:  # the user may have injected, which replaces a view
                return made[0] if single else type(returned)(made) if isinstance(returned, list | tuple) else returned
        except Exception as error:
            builder.give_up(error)
        return returned

    def _prepare(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> Prepared | None:
        """Call before the op runs. None if it is to be left out of the trace."""
        tracer, builder, self._is_setup = self._tracer, self._builder, False
        if tracer.listener:
            tracer.listener.op_starting(op, args, caller)
        grad_node = current_autograd_node() if tracer.backward_depth else None
        # An op with gradients on in a backward pass is a forward op that a checkpoint is running again.
        is_backward = tracer.backward_depth and (tracer.backward.creates_graph or not torch.is_grad_enabled())
        if op.is_event and not self._handle_event(op, args, grad_node if is_backward else None, caller):
            return None
        tracer.segmenter.ops += 1
        in_optimizer = tracer.optimizer_step.optimizer is not None and not tracer.optimizer_step.in_closure
        self._is_top_level = not (tracer.module_depth or tracer.backward_depth or in_optimizer)
        if self._is_top_level:
            return self._prepare_top_level(op, args, caller)
        if not builder.watching:
            return None
        prepared: Prepared = []
        for piece, piece_args in pieces_of(op, args) if op.is_special else ((op, args),):
            op_inputs, name = self._capture.read(piece, piece_args), None
            if is_backward:
                node = tracer.backward.node(grad_node, op_inputs.call)
                if caller and caller.f_code is not ENGINE:
                    tracer.backward.credit_hook(node, caller)
                if tracer.backward.leaf is not None:
                    name = tracer.backward.stored_name(op.kernel)
                elif builder.reporting:
                    tracer.backward.tag_incoming(op_inputs.inputs)
            elif in_optimizer:
                node = self._optimizer_node(op_inputs)
            else:
                stack = self._shared(capture_stack(caller)) if builder.reporting else capture_stack(caller)
                node = self._scoped_node(piece, stack)
                node.attributes = op_inputs.call
            prepared.append((node, op_inputs, name))
        return prepared

    def _handle_event(
        self, op: Op, args: Sequence[Any], grad_node: AutogradNode | None, caller: FrameType | None
    ) -> bool:
        """Report what one of the few event ops says about the program. Returns whether the op joins the trace."""
        tracer = self._tracer
        if op.kernel == "_local_scalar_dense":
            tracer.read_out(args[0])
            return False
        if op.kernel == "detach" and caller and args[0].requires_grad and is_written_detach(caller):
            note_detach(tracer.operands.storages.known(args[0]), caller)
        if op.kernel in ("detach", "alias"):
            # The same memory in the same layout is the same tensor, unless it is becoming a weight's gradient.
            return grad_node is not None and grad_node.name().endswith("AccumulateGrad")
        if op.kernel == "set_":
            return False  # it only points a tensor at other memory, and what wrote that memory is to blame for it
        if op.kernel == "lift_fresh":
            # torch.tensor() makes a constant. torch.from_numpy() borrows memory, which cannot be resized and is data.
            return bool(args[0].untyped_storage().resizable())
        if op.kernel == "_amp_update_scale_":  # GradScaler ends each step with it, even one that it skips
            tracer.segmenter.report(Update())
        else:
            tracer.reporter.zeroing(tensors_in(args[0]))
        return True

    def _scoped_node(self, op: Op, stack: RawStack) -> Node:
        node = self._builder.node(op.short_name, op.name, op.kind, stack)
        name = self._tracer.sites.name_in_scope(thread_scopes.prefix, op.short_name, stack, node.name)
        if name != node.name:
            node.name, node.former_name = name, node.name
        return node

    def _shared(self, stack: RawStack) -> RawStack:
        """One object for all equal stacks, so that a recording resolves it only once."""
        if len(self._stacks) > _MOST_SHARED_STACKS:
            self._stacks.clear()
        return self._stacks.setdefault(stack.site(), stack)

    def _optimizer_node(self, op_inputs: OpInputs) -> Node:
        step, op = self._tracer.optimizer_step, op_inputs.call.op
        kind = type(step.optimizer)
        for name in self._tracer.sites.take_untraced_names():
            self._builder.unique(thread_scopes.prefix + name)
        stack = step.stack if kind.__module__.startswith("torch.") else capture_stack()
        node = self._builder.node(f"{kind.__name__}/{op.short_name}", op.name, op.kind, stack)
        node.attributes, node.phase = op_inputs.call, Phase.OPTIMIZER
        if step.stack is not self._settings_read_in and step.optimizer:
            self._settings_read_in, self._nonfinite_settings = step.stack, _nonfinite_settings(step.optimizer)
        if self._nonfinite_settings:
            op_inputs.call.extra = {"nonfinite_settings": self._nonfinite_settings}
        return node

    def _prepare_top_level(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> Prepared | None:
        """For an op outside any module, backward pass and optimizer."""
        tracer, builder = self._tracer, self._builder
        stack = capture_stack(caller)
        site, count = (stack.site(), id(op)), len(args)
        natives = tensors_in([args[index] for index in op.reads if index < count])
        if not all(map(is_readable, natives)):
            return None
        self._is_setup = tracer.sites.is_setup(site, stack)
        if self._is_setup and not self._matters_in_setup(op, args, natives):
            return None
        builds_graph = torch.is_grad_enabled() and any(map(_requires_grad, natives))
        if tracer.in_script and not self._is_setup:
            tracer.before_top_level_op(tracer.reporter.top_level_op(op, args, site, builds_graph), bool(natives))
        updates = (
            not builds_graph and tracer.segmenter.is_past_backward and tracer.reporter.is_part_of_update(op, natives)
        )
        by_site = tracer.in_script and not thread_scopes.prefix
        prepared: Prepared = []
        for piece, piece_args in pieces_of(op, args) if op.is_special else ((op, args),):
            # An unwatched run takes its names too, or a later run's would depend on which runs were watched.
            name = tracer.sites.name(site, stack, piece.short_name) if by_site else None
            if not builder.watching:
                continue
            op_inputs = self._capture.read(piece, piece_args)
            node = builder.node(name, op.name, piece.kind, stack) if name else self._scoped_node(piece, stack)
            node.attributes, node.phase = op_inputs.call, Phase.OPTIMIZER if updates else Phase.FORWARD
            prepared.append((node, op_inputs, None))
        return prepared

    def _check_setup(self, op: Op, args: Sequence[Any], returned: Any) -> None:
        """Add an op that builds a model to the trace after all, if it has computed a NaN or an Inf."""
        builder, made = self._builder, tensors_in(returned)
        if op.kind in _STORING_KINDS or op.writes or op.is_special or not builder.watching:
            return
        floats = [native for native in made if is_readable(native) and native.is_floating_point()]
        if not all(map(builder.reader.finite, floats)):
            op_inputs = self._capture.read(op, args)
            node = builder.node(op.short_name, op.name, op.kind, capture_stack())
            node.attributes = op_inputs.call
            self._capture.add_finished(node, op_inputs, made, None, None)

    def _matters_in_setup(self, op: Op, args: Sequence[Any], natives: Sequence[torch.Tensor]) -> bool:
        """Building a model is left out, unless it passes a NaN or an Inf on."""
        storages = self._tracer.operands.storages
        if any((known := storages.known(native)) and known.finite is False for native in natives):
            return True
        for native in tensors_in([args[index] for index in op.writes if index < len(args)]):
            storage, _ = storages.locate(native)
            storage.forget()
            storage.allocation = None
        return False

    def _failed(self, prepared: Prepared, error: Exception) -> None:
        node, op_inputs, _ = prepared[0]
        self._tracer.blame.op_raised(self._capture.add_failed(node, op_inputs, error))

    def _add_pieces(self, op: Op, prepared: Prepared, returned: Any) -> None:
        if op.is_collective:
            await_collective(op, returned)
            _, op_inputs, _ = prepared[0]
            op_inputs.call.extra = {**(op_inputs.call.extra or {}), **group_of(op, op_inputs.args)}
        for index, (node, op_inputs, name) in enumerate(prepared):
            made = outputs_of(op_inputs.call.op, returned, op_inputs.written, index)
            if op.is_fused_dropout and index:
                op_inputs.inputs.append(self._tracer.operands.tensor(returned[1]))
                op_inputs.natives.append(returned[1])
            self._add(node, op_inputs, made, name)

    def _add(self, node: Node, op_inputs: OpInputs, made: list[torch.Tensor], name: str | None) -> Execution:
        tracer = self._tracer
        execution = self._capture.add_finished(node, op_inputs, made, name, tracer.backward.leaf if name else None)
        tracer.backward.note(execution)
        if self._is_top_level and node.phase is not Phase.BACKWARD:
            for tensor in execution.outputs:
                assert isinstance(tensor, TorchTensor)
                tensor.may_be_weight = not tensor.storage.is_weight
        if tracer.profiler:
            tracer.profiler.computed(execution)
        return execution


def _nonfinite_settings(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The learning rate, or any other Python number among its settings, if it is NaN or Inf."""
    return {
        name: str(float(number))
        for group in optimizer.param_groups
        for name, setting in group.items()
        for number in (setting if isinstance(setting, tuple) else (setting,))
        if isinstance(number, float | np.floating) and not math.isfinite(number)
    }


@contextmanager
def mode_suspended(tracer: ThreadTracer) -> Iterator[None]:
    """Take the mode off, for code that acts differently under any mode, even one that does nothing."""
    mode = current_mode()
    with ExitStack() as undo:
        if isinstance(mode, TracingMode):
            mode.__exit__(None, None, None)
            undo.callback(mode.__enter__)
        undo.callback(tracer.set_busy, tracer.busy)
        tracer.set_busy(True)
        yield
