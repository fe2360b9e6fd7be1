"""The dispatch mode, through which every op of the watched thread passes on its way to its kernel."""

import math
import sys
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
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
from tfdbg_cli.runtimes.torch.capture.backlog import Maker, with_stand_ins
from tfdbg_cli.runtimes.torch.capture.executions import Capture, OpInputs
from tfdbg_cli.runtimes.torch.capture.names import has_own_dispatch, is_readable
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.special import await_collective, group_of, outputs_of, pieces_of
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.internals import (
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
from tfdbg_cli.runtimes.torch.training.backward import Derivative
from tfdbg_cli.runtimes.torch.training.detaches import is_written_detach, note_detach
from tfdbg_cli.trace.model import Execution, Node, Phase
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack

_OPS: dict[int, Op] = {}  # by the overload's identity, which hashes faster than the overload
_requires_grad = attrgetter("requires_grad")
_NO_KEYWORDS: dict[str, Any] = {}
_MOST_SHARED_STACKS = 20_000
_STORING_KINDS = {*MOVING_KINDS, OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.RANDOM, OpKind.CAST}

_BY_MODULE, _BY_BACKWARD, _BY_OPTIMIZER = Maker(Phase.FORWARD), Maker(Phase.BACKWARD), Maker(Phase.OPTIMIZER)
_BY_TOP_LEVEL, _BY_UPDATE_BY_HAND = Maker(Phase.FORWARD, True), Maker(Phase.OPTIMIZER, True)

# Where an op stands in the program: a node for each of its pieces, or what a backward op's nodes are made from.
Place = tuple[Node, ...] | Derivative
# The executions that an op is about to make: a node, its inputs, and the `Derivative.stores` of a backward op.
Prepared = list[tuple[Node, OpInputs, tuple[str, torch.Tensor] | None]]
Saved = Mapping[int, torch.Tensor]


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
        self._builder, self._backlog = tracer.builder, tracer.backlog
        self._capture = Capture(tracer.operands, tracer.results.note)
        self._stacks: dict[Hashable, RawStack] = {}
        self._settings_read_in: RawStack | None = None  # the optimizer's step in which these were read
        self._nonfinite_settings: dict[str, str] = {}
        self._is_setup, self._maker = False, _BY_MODULE  # these describe the op in hand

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
        tracer, backlog = self._tracer, self._backlog
        flat = op.flatten(args, kwargs) if kwargs else args
        note = prepared = saved = None
        try:
            if place := self._place(op, flat, caller):
                maker = self._maker
                if backlog.is_open and op.can_wait and not (op.allocates and _may_be_for_kernel(op, caller)):
                    note = backlog.begin([self._add_late, op, place, maker], op, flat)
                if note is None:
                    backlog.catch_up()
                    prepared = self._prepare(op, place, flat)
                elif op.is_risky and op.writes:
                    saved = self._capture.save_overwritten(op, flat)
        except Exception as error:
            self._builder.give_up(error)
            place = None
        if not place:
            returned = op.run(*args, **kwargs)
            if self._is_setup:
                tracer.safely(self._check_setup, op, flat, returned)
            if not op.is_event:
                tracer.backward.skip()
            return returned
        profiler = tracer.profiler
        try:
            returned = profiler.call(op, args, kwargs) if profiler else op.run(*args, **kwargs)
            if tracer.operands.uses_accelerator:
                devices.wait_for(tensors_in((args, returned)))
        except Exception as error:
            tracer.safely(self._failed, prepared or tracer.safely(self._take_back, note, flat, saved), error)
            raise
        try:
            if note and backlog.end(note, op, flat, returned, maker):
                if type(place) is tuple:
                    tracer.backward.note(place[0])
                return returned
            prepared = prepared or self._take_back(note, flat, saved)
            executions, made = self._add(op, prepared, returned, maker)
            tracer.backward.note(executions[0].node, executions[0].outputs)
            if backlog.is_open and (self._builder.met_nonfinite or tracer.operands.uses_accelerator):
                backlog.close()
            if op.allocates and type(returned) is torch.Tensor and caller and _may_be_for_kernel(op, caller):
                tracer.operands.allocated(executions[0].node, returned, caller)
            if profiler and not op.is_special:
                executions[0].flops = count_flops(op, args, kwargs, returned)
            if op.is_view and made:  # the user may have injected, which replaces a view
                if isinstance(returned, list | tuple):
                    return type(returned)(made)
                return made[0] if type(returned) is torch.Tensor else returned
        except Exception as error:
            self._builder.give_up(error)
        return returned

    def _place(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> Place | None:
        """Call before the op runs. None if it is to be left out of the trace."""
        tracer, self._is_setup = self._tracer, False
        if tracer.listener:
            tracer.listener.op_starting(op, args, caller)
        backward = tracer.backward
        # An op with gradients on in a backward pass is a forward op that a checkpoint is running again.
        is_backward = tracer.backward_depth and (backward.creates_graph or not torch.is_grad_enabled())
        if op.is_event and not self._handle_event(op, args, current_autograd_node() if is_backward else None, caller):
            return None
        tracer.segmenter.ops += 1
        in_optimizer = tracer.optimizer_step.optimizer is not None and not tracer.optimizer_step.in_closure
        if not (tracer.module_depth or tracer.backward_depth or in_optimizer):
            return self._place_top_level(op, args, caller)
        if not self._builder.watching:
            return None
        if is_backward:
            self._maker, derivative = _BY_BACKWARD, backward.derivative(current_autograd_node(), caller)
            if backward.leaf is not None and (name := backward.stored_name(op.kernel)):
                return replace(derivative, stores=(name, self._backlog.stand_in(backward.leaf)))
            return derivative
        if in_optimizer:
            self._maker = _BY_OPTIMIZER
            return tuple(self._optimizer_node(piece) for piece, _ in pieces_of(op, args))
        self._maker = _BY_MODULE
        stack = self._shared(capture_stack(caller)) if self._builder.reporting else capture_stack(caller)
        if op.is_special:
            return tuple(self._scoped_node(piece, stack) for piece, _ in pieces_of(op, args))
        return (self._scoped_node(op, stack),)

    def _prepare(self, op: Op, place: Place, args: Sequence[Any], saved: Saved | None = None) -> Prepared:
        prepared: Prepared = []
        for piece, piece_args in pieces_of(op, args) if op.is_special else ((op, args),):
            op_inputs, stores = self._capture.read(piece, piece_args, saved), None
            if isinstance(place, tuple):
                node = place[len(prepared)]
            else:
                node, stores = self._tracer.backward.node(place, piece), place.stores
                if self._builder.reporting:
                    self._tracer.backward.tag_incoming(op_inputs.inputs)
            # Until now the node's attributes were only those that its arguments do not give.
            op_inputs.call.extra, node.attributes = node.attributes or None, op_inputs.call
            prepared.append((node, op_inputs, stores))
        return prepared

    def _add_late(self, op: Op, place: Place, maker: Maker, *stand_ins: Any) -> None:
        """Add an op from the backlog, given stand-ins for its arguments and then for its result."""
        self._add(op, self._prepare(op, place, stand_ins[:-1], {}), stand_ins[-1], maker)

    def _take_back(self, note: Any, args: Sequence[Any], saved: Saved | None) -> Prepared:
        """For an op that was to be put off, and has raised or made something that must be traced at once."""
        self._backlog.catch_up()
        _, op, place, _, *stand_ins = with_stand_ins(note)
        # Its operands are found by their stand-ins first, since it may have spoiled the natives by now.
        for piece, piece_args in pieces_of(op, stand_ins[: len(args)]):
            self._capture.read(piece, piece_args, {})
        return self._prepare(op, place, args, saved or {})

    def _handle_event(
        self, op: Op, args: Sequence[Any], grad_node: AutogradNode | None, caller: FrameType | None
    ) -> bool:
        """Report what one of the few event ops says about the program. Returns whether the op joins the trace."""
        tracer = self._tracer
        if op.kernel == "_local_scalar_dense":
            tracer.read_out(args[0])
            return False
        if op.kernel == "detach" and caller and args[0].requires_grad and is_written_detach(caller):
            line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._backlog.put_off(partial(note_detach, tracer.operands.storages, line), args[0])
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

    def _optimizer_node(self, op: Op) -> Node:
        step = self._tracer.optimizer_step
        kind = type(step.optimizer)
        for name in self._tracer.sites.take_untraced_names():
            self._builder.unique(thread_scopes.prefix + name)
        stack = step.stack if kind.__module__.startswith("torch.") else capture_stack()
        node = self._builder.node(f"{kind.__name__}/{op.short_name}", op.name, op.kind, stack)
        node.phase = Phase.OPTIMIZER
        if step.stack is not self._settings_read_in and step.optimizer:
            self._settings_read_in, self._nonfinite_settings = step.stack, _nonfinite_settings(step.optimizer)
        if self._nonfinite_settings:
            node.attributes = {"nonfinite_settings": self._nonfinite_settings}
        return node

    def _place_top_level(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> Place | None:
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
        self._maker, nodes = _BY_UPDATE_BY_HAND if updates else _BY_TOP_LEVEL, []
        for piece, _ in pieces_of(op, args) if op.is_special else ((op, args),):
            # An unwatched run takes its names too, or a later run's would depend on which runs were watched.
            name = tracer.sites.name(site, stack, piece.short_name) if by_site else None
            if builder.watching:
                nodes.append(
                    builder.node(name, op.name, piece.kind, stack) if name else self._scoped_node(piece, stack)
                )
                if updates:
                    nodes[-1].phase = Phase.OPTIMIZER
        return tuple(nodes)

    def _check_setup(self, op: Op, args: Sequence[Any], returned: Any) -> None:
        """Add an op that builds a model to the trace after all, if it has computed a NaN or an Inf."""
        builder, made = self._builder, tensors_in(returned)
        if op.kind in _STORING_KINDS or op.writes or op.is_special or not builder.watching:
            return
        floats = [native for native in made if is_readable(native) and native.is_floating_point()]
        if not all(map(builder.reader.finite, floats)):
            self._backlog.close()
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

    def _add(
        self, op: Op, prepared: Prepared, returned: Any, maker: Maker
    ) -> tuple[list[Execution], list[torch.Tensor]]:
        """Add an op that has run. Returns its executions, and the natives that the last of them made."""
        tracer, executions = self._tracer, list[Execution]()
        if op.is_collective:
            await_collective(op, returned)
            _, op_inputs, _ = prepared[0]
            op_inputs.call.extra = {**(op_inputs.call.extra or {}), **group_of(op, op_inputs.args)}
        for node, op_inputs, stores in prepared:
            if not op.is_special:
                made = [returned] if type(returned) is torch.Tensor else tensors_in(returned) or list(op_inputs.written)
            else:
                made = outputs_of(op_inputs.call.op, returned, op_inputs.written, len(executions))
                if op.is_fused_dropout and executions:
                    op_inputs.inputs.append(tracer.operands.tensor(returned[1]))
                    op_inputs.natives.append(returned[1])
            execution = self._capture.add_finished(node, op_inputs, made, *stores or (None, None))
            if maker.is_top_level:
                for tensor in execution.outputs:
                    assert isinstance(tensor, TorchTensor)
                    tensor.may_be_weight = not tensor.storage.is_weight
            if tracer.profiler:
                tracer.profiler.computed(execution)
            executions.append(execution)
        return executions, made


def _may_be_for_kernel(op: Op, caller: FrameType | None) -> bool:
    """Whether memory that this op allocates may be for a foreign kernel to write to."""
    return caller is not None and may_launch_kernel(caller) and (op.is_uninitialised or is_inside_custom_function())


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
