"""The dispatch mode, through which every op of the watched thread passes on its way to its kernel."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from types import FrameType
from typing import Any, NoReturn

import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.torch.capture import devices
from tfdbg_cli.runtimes.torch.capture.arrivals import may_launch_kernel
from tfdbg_cli.runtimes.torch.capture.executions import Capture, OpInputs
from tfdbg_cli.runtimes.torch.capture.names import has_own_dispatch, is_readable
from tfdbg_cli.runtimes.torch.capture.ops import Op, tensors_in
from tfdbg_cli.runtimes.torch.capture.special import await_collective, group_of, outputs_of, pieces_of
from tfdbg_cli.runtimes.torch.capture.storage import TorchTensor
from tfdbg_cli.runtimes.torch.deferral.backlog import Maker, with_stand_ins
from tfdbg_cli.runtimes.torch.deferral.op_log import LoggedOp, Outputs, logged_with_stand_ins
from tfdbg_cli.runtimes.torch.deferral.repeats import OP, RepeatedRuns, inner_frames
from tfdbg_cli.runtimes.torch.hooks.modules import ModuleCalls
from tfdbg_cli.runtimes.torch.hooks.placement import BY_BACKWARD, BY_MODULE, Place, Placer, joins_no_trace
from tfdbg_cli.runtimes.torch.internals import (
    ACCUMULATE_GRAD,
    ENGINE,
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
from tfdbg_cli.trace.model import Execution, Node
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.raw_stack import capture_stack

_OPS: dict[int, Op] = {}  # by the overload's identity, which hashes faster than the overload
_NO_KEYWORDS: dict[str, Any] = {}
_STORING_KINDS = {*MOVING_KINDS, OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.RANDOM, OpKind.CAST}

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
        self.tracer = tracer
        self._builder, self._backlog, self._storages = tracer.builder, tracer.backlog, tracer.operands.storages
        self._capture = Capture(tracer.operands, tracer.results.note)
        self._modules = ModuleCalls(tracer)
        self._placer = Placer(tracer, self._modules)
        self.repeats = tracer.pattern and RepeatedRuns(tracer, self._modules, tracer.pattern)
        self.module_calls = self.repeats or self._modules
        tracer.op_log.add_to_trace = self._add_logged

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        tracer, kwargs = self.tracer, kwargs or _NO_KEYWORDS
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
            repeats = self.repeats
            if repeats and (repeats.is_on or (not tracer.backward_depth and repeats.may_begin)):
                return self._dispatch_repeated(repeats, op, args, kwargs, caller)
            if tracer.op_log.is_on and op.can_be_logged and caller:
                return self._dispatch_logged(op, args, kwargs, caller)
            return self._dispatch(op, args, kwargs, caller)
        finally:
            tracer.busy = False

    def _dispatch_logged(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType) -> Any:
        """Only an op inside a module or one of torch's own derivatives is logged."""
        tracer, log = self.tracer, self.tracer.op_log
        source: object = None
        context: object
        if tracer.backward_depth:
            if caller.f_code is ENGINE and type(grad_node := current_autograd_node()) is not ACCUMULATE_GRAD:
                source, context, maker = grad_node, tracer.backward.stack, BY_BACKWARD
        elif tracer.module_depth and not tracer.optimizer_step.is_updating:
            source, context, maker = self._modules.stack_of(caller), thread_scopes.entries, BY_MODULE
        if source is None or not _suits_log(op, args, caller, log.outputs):
            return self._dispatch(op, args, kwargs, caller)
        try:
            returned = op.run(*args, **kwargs) if kwargs else op.run(*args)
        except Exception as error:
            return self._dispatch_late(op, args, kwargs, caller, log.outputs, partial(_raise, error))
        if not log.outputs.admit(op, returned, maker):
            return self._dispatch_late(op, args, kwargs, caller, log.outputs, lambda: returned)
        tracer.segmenter.ops += 1
        numbers = tracer.backward.take_numbers() if maker is BY_MODULE else None
        log.add(op, op.flatten(args, kwargs) if kwargs else args, returned, source, context, numbers)
        return returned

    def _dispatch_repeated(
        self, repeats: RepeatedRuns, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], caller: FrameType | None
    ) -> Any:
        if op.is_event and (repeats.read_out(args[0]) if op.reads_out else joins_no_trace(op, args)):
            return op.run(*args)
        stack = inner_frames(caller) if repeats.depth else capture_stack(caller)
        is_expected = op.can_be_logged and (repeats.depth or repeats.expects(id(op), stack))
        if not (is_expected and not thread_scopes.entries and _suits_log(op, args, caller, repeats.outputs)):
            self.tracer.stop_repeating()
            return self._dispatch(op, args, kwargs, caller)
        try:
            returned = op.run(*args, **kwargs) if kwargs else op.run(*args)
        except Exception as error:
            return self._dispatch_late(op, args, kwargs, caller, repeats.outputs, partial(_raise, error))
        records_graph = torch.is_grad_enabled()
        is_differentiable = records_graph and self.tracer.backward.has_new_numbers()
        if is_differentiable or not repeats.outputs.admit(op, returned, BY_MODULE):
            return self._dispatch_late(op, args, kwargs, caller, repeats.outputs, lambda: returned)
        repeats.log.append((OP, stack, op, op.flatten(args, kwargs) if kwargs else args, returned, records_graph))
        return returned

    def _dispatch_late(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        caller: FrameType | None,
        logged: Outputs,
        outcome: Callable[[], Any],
    ) -> Any:
        """For an op that was to be logged, and has raised or made something that must be traced at once."""
        tracer, makers = self.tracer, logged.makers

        def catch_up() -> None:
            tracer.op_log.stop()
            # Its operands are found by their stand-ins first, since it may have spoiled the natives by now.
            if op.writes:
                self._capture.read(op, logged_with_stand_ins(op.flatten(args, kwargs), makers, self._storages), {})

        with tracer.backward.numbers_kept():
            tracer.safely(catch_up)
        return self._dispatch(op, args, kwargs, caller, outcome)

    def _add_logged(self, logged: LoggedOp, makers: dict[int, Maker]) -> None:
        if place := self._placer.place_logged(logged):
            op, stand_ins = logged.op, logged_with_stand_ins([*logged.args, logged.returned], makers, self._storages)
            if op.writes:
                stand_ins[-1] = stand_ins[0]
            self._add_late(op, *place, *stand_ins)

    def _dispatch(
        self,
        op: Op,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        caller: FrameType | None,
        outcome: Callable[[], Any] | None = None,
    ) -> Any:
        """`outcome` is given if the op has run already. It returns or raises as the op did."""
        tracer, backlog = self.tracer, self._backlog
        flat = op.flatten(args, kwargs) if kwargs else args
        note = prepared = saved = None
        try:
            if place := self._placer.place(op, flat, caller):
                maker = self._placer.maker
                can_wait = backlog.is_open and op.can_wait and not outcome
                if can_wait and not (op.allocates and _may_be_for_kernel(op, caller)):
                    note = backlog.begin([self._add_late, op, place, maker], op, flat)
                if note is None:
                    backlog.catch_up()
                    prepared = self._prepare(op, place, flat, {} if outcome else None)
                elif op.is_risky and op.writes:
                    saved = self._capture.save_overwritten(op, flat)
        except Exception as error:
            self._builder.give_up(error)
            place = None
        if not place:
            returned = outcome() if outcome else op.run(*args, **kwargs)
            if self._placer.is_setup:
                tracer.safely(self._check_setup, op, flat, returned)
            if not op.is_event:
                tracer.backward.skip()
            return returned
        profiler = tracer.profiler
        try:
            if outcome:
                returned = outcome()
            else:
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

    def _prepare(self, op: Op, place: Place, args: Sequence[Any], saved: Saved | None = None) -> Prepared:
        prepared: Prepared = []
        for piece, piece_args in pieces_of(op, args) if op.is_special else ((op, args),):
            op_inputs, stores = self._capture.read(piece, piece_args, saved), None
            if isinstance(place, tuple):
                node = place[len(prepared)]
            else:
                node, stores = self.tracer.backward.node(place, piece), place.stores
                if self._builder.reporting:
                    self.tracer.backward.tag_incoming(op_inputs.inputs)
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

    def _failed(self, prepared: Prepared, error: Exception) -> None:
        node, op_inputs, _ = prepared[0]
        self.tracer.blame.op_raised(self._capture.add_failed(node, op_inputs, error))

    def _add(
        self, op: Op, prepared: Prepared, returned: Any, maker: Maker
    ) -> tuple[list[Execution], list[torch.Tensor]]:
        """Add an op that has run. Returns its executions, and the natives that the last of them made."""
        tracer, executions = self.tracer, list[Execution]()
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


def _suits_log(op: Op, args: Sequence[Any], caller: FrameType | None, outputs: Outputs) -> bool:
    if op.writes:
        return outputs.may_be_written(args[0])
    if op.is_event:
        return not joins_no_trace(op, args)
    return not (op.allocates and _may_be_for_kernel(op, caller))


def _raise(error: Exception) -> NoReturn:
    raise error


def _may_be_for_kernel(op: Op, caller: FrameType | None) -> bool:
    """Whether memory that this op allocates may be for a foreign kernel to write to."""
    return caller is not None and may_launch_kernel(caller) and (op.is_uninitialised or is_inside_custom_function())


@contextmanager
def mode_suspended(tracer: ThreadTracer) -> Iterator[None]:
    """Take the mode off, for code that acts differently under any mode, even one that does nothing."""
    tracer.stop_repeating()
    mode = current_mode()
    with ExitStack() as undo:
        if isinstance(mode, TracingMode):
            mode.__exit__(None, None, None)
            undo.callback(mode.__enter__)
        undo.callback(tracer.set_busy, tracer.busy)
        tracer.set_busy(True)
        yield
