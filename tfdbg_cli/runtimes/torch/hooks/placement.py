"""Works out where an op stands in the program: in which run, module or derivative, and under what name."""

import math
import sys
from collections.abc import Hashable, Sequence
from dataclasses import replace
from functools import partial
from operator import attrgetter
from types import FrameType
from typing import Any

import numpy as np
import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.steps.events import Update
from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.special import pieces_of
from tfdbg_cli.runtimes.torch.deferral.backlog import Maker
from tfdbg_cli.runtimes.torch.deferral.op_log import LoggedOp
from tfdbg_cli.runtimes.torch.deferral.pattern import SET_UP, Event
from tfdbg_cli.runtimes.torch.hooks.modules import ModuleCalls
from tfdbg_cli.runtimes.torch.internals import ACCUMULATE_GRAD, AutogradNode, current_autograd_node
from tfdbg_cli.runtimes.torch.tracer import ThreadTracer
from tfdbg_cli.runtimes.torch.training.backward import Derivative
from tfdbg_cli.runtimes.torch.training.detaches import is_written_detach, note_detach
from tfdbg_cli.trace.model import Node, Phase
from tfdbg_cli.trace.raw_stack import RawStack, call_from, capture_stack

_requires_grad = attrgetter("requires_grad")
_MOST_SHARED_STACKS = 20_000

BY_MODULE, BY_BACKWARD, _BY_OPTIMIZER = Maker(Phase.FORWARD), Maker(Phase.BACKWARD), Maker(Phase.OPTIMIZER)
_BY_TOP_LEVEL, _BY_UPDATE_BY_HAND = Maker(Phase.FORWARD, True), Maker(Phase.OPTIMIZER, True)

# Where an op stands in the program: a node for each of its pieces, or what a backward op's nodes are made from.
Place = tuple[Node, ...] | Derivative


class Placer:
    """Makes the nodes of one thread's ops, and tells the tracer what those ops say about the program's steps."""

    def __init__(self, tracer: ThreadTracer, modules: ModuleCalls) -> None:
        self._tracer, self._modules = tracer, modules
        self._builder, self._backlog = tracer.builder, tracer.backlog
        self._stacks: dict[Hashable, RawStack] = {}
        self._settings_read_in: RawStack | None = None  # the optimizer's step in which these were read
        self._nonfinite_settings: dict[str, str] = {}
        self.is_setup, self.maker = False, BY_MODULE  # these describe the op in hand

    def place(self, op: Op, args: Sequence[Any], caller: FrameType | None) -> Place | None:
        """Call before the op runs. None if it is to be left out of the trace."""
        tracer, self.is_setup = self._tracer, False
        if tracer.listener:
            tracer.listener.op_starting(op, args, caller)
        backward = tracer.backward
        # An op with gradients on in a backward pass is a forward op that a checkpoint is running again.
        is_backward = tracer.backward_depth and (backward.creates_graph or not torch.is_grad_enabled())
        if op.is_event and not self._handle_event(op, args, current_autograd_node() if is_backward else None, caller):
            return None
        tracer.segmenter.ops += 1
        in_optimizer = tracer.optimizer_step.is_updating
        if not (tracer.module_depth or tracer.backward_depth or in_optimizer):
            return self._place_top_level(op, args, caller)
        if not self._builder.watching:
            return None
        grad_node = current_autograd_node() if is_backward else None
        if tracer.op_log.is_on and (type(grad_node) is not ACCUMULATE_GRAD if is_backward else not in_optimizer):
            with backward.numbers_kept():
                tracer.op_log.stop()
        if is_backward:
            self.maker, derivative = BY_BACKWARD, backward.derivative(grad_node, caller)
            if backward.leaf is not None and (name := backward.stored_name(op.kernel)):
                return replace(derivative, stores=(name, self._backlog.stand_in(backward.leaf)))
            return derivative
        if in_optimizer:
            self.maker = _BY_OPTIMIZER
            return tuple(self._optimizer_node(piece) for piece, _ in pieces_of(op, args))
        self.maker = BY_MODULE
        stack = self._modules.stack_of(caller)
        if self._builder.reporting:
            stack = self._shared(stack)
        if op.is_special:
            return tuple(self._scoped_node(piece, stack) for piece, _ in pieces_of(op, args))
        return (self._scoped_node(op, stack),)

    def place_logged(self, logged: LoggedOp) -> tuple[Place, Maker] | None:
        """For an op that has waited in a log. Its context is None if the tracer is going through its whole run."""
        op, args, _, source, context, numbers = logged
        backward = self._tracer.backward
        if numbers is None:
            return backward.derivative_of(source, context), BY_BACKWARD
        if context is None:
            place = call_from(source, lambda: self.place(op, args, sys._getframe(1)), (), {})
            return (place, self.maker) if place else None
        with thread_scopes.set_to(context):
            node = self._scoped_node(op, source)
        backward.match(node, numbers)
        return (node,), BY_MODULE

    def _handle_event(
        self, op: Op, args: Sequence[Any], grad_node: AutogradNode | None, caller: FrameType | None
    ) -> bool:
        """Report what one of the few event ops says about the program. Returns whether the op joins the trace."""
        tracer = self._tracer
        if op.reads_out:
            tracer.read_out(args[0])
            return False
        if op.kernel == "detach" and caller and args[0].requires_grad and is_written_detach(caller):
            line = f"{caller.f_code.co_filename}:{caller.f_lineno}"
            self._backlog.put_off(partial(note_detach, tracer.operands.storages, line), args[0])
        if op.kernel in ("detach", "alias"):
            # The same memory in the same layout is the same tensor, unless it is becoming a weight's gradient.
            return isinstance(grad_node, ACCUMULATE_GRAD)
        if op.kernel == "set_":
            return False  # it only points a tensor at other memory, and what wrote that memory is to blame for it
        if op.kernel == "lift_fresh":
            return not joins_no_trace(op, args)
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
        self.is_setup = tracer.sites.is_setup(site, stack)
        if self.is_setup and not self._matters_in_setup(op, args, natives):
            return None
        builds_graph = torch.is_grad_enabled() and any(map(_requires_grad, natives))
        if tracer.in_script and not self.is_setup:
            tracer.before_top_level_op(tracer.reporter.top_level_op(op, args, site, builds_graph), bool(natives))
        if tracer.pattern:
            tracer.pattern.hear(Event(SET_UP if self.is_setup else id(op), stack, torch.is_grad_enabled()))
        updates = (
            not builds_graph and tracer.segmenter.is_past_backward and tracer.reporter.is_part_of_update(op, natives)
        )
        by_site = tracer.in_script and not thread_scopes.prefix
        self.maker, nodes = _BY_UPDATE_BY_HAND if updates else _BY_TOP_LEVEL, []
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


def joins_no_trace(op: Op, args: Sequence[Any]) -> bool:
    """Whether an event op, outside a backward pass, says nothing at all."""
    if op.kernel == "lift_fresh":
        # torch.tensor() makes a constant. torch.from_numpy() borrows memory, which cannot be resized and is data.
        return not args[0].untyped_storage().resizable()
    return op.kernel in ("detach", "alias") and not args[0].requires_grad


def _nonfinite_settings(optimizer: torch.optim.Optimizer) -> dict[str, str]:
    """The learning rate, or any other Python number among its settings, if it is NaN or Inf."""
    return {
        name: str(float(number))
        for group in optimizer.param_groups
        for name, setting in group.items()
        for number in (setting if isinstance(setting, tuple) else (setting,))
        if isinstance(number, float | np.floating) and not math.isfinite(number)
    }
