"""Follows one thread through the calls that it makes outside any module: it tapes each, and probes what it returns."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from types import FrameType
from typing import Any

import torch

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.steps import events
from tfdbg_cli.runtimes.steps.segmenter import STAGES_THAT_MAY_END, Stage
from tfdbg_cli.runtimes.torch.capture.names import is_readable, named_arguments, named_tensors
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.internals import is_tracing, write_count
from tfdbg_cli.runtimes.torch.light.checks.edges import Edge
from tfdbg_cli.runtimes.torch.light.checks.step import Call
from tfdbg_cli.runtimes.torch.light.internals import is_transforming
from tfdbg_cli.runtimes.torch.light.routine import DIFFERS, Routine, RoutineFinder
from tfdbg_cli.runtimes.torch.light.runs import LightRuns
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind, writes_in_place
from tfdbg_cli.runtimes.torch.light.tape.models import Model
from tfdbg_cli.runtimes.torch.light.tape.state import RandomState, random_state
from tfdbg_cli.runtimes.torch.light.tape.tape import Alias, Entry, Gradient, Made, tensors_within
from tfdbg_cli.runtimes.torch.light.updates import Updates
from tfdbg_cli.runtimes.torch.light.writes import Writes, is_large_store
from tfdbg_cli.trace.raw_stack import RawStack, call_from, capture_stack
from tfdbg_cli.trace.run import Runtime

MODULE = Callee("module", CallKind.MODEL)

# Looked up once, since an enum's attributes are slow to read.
_MODEL, _COMPILED, _BACKWARD, _ALIAS = CallKind.MODEL, CallKind.COMPILED, CallKind.BACKWARD, CallKind.ALIAS
_COMPUTES, _WRITES, _READS_OUT, _OUTPUT = CallKind.COMPUTES, CallKind.WRITES, CallKind.READS_OUT, Edge.OUTPUT

_REPEATABLE = (_MODEL, _COMPUTES, _BACKWARD, _ALIAS, _READS_OUT, CallKind.CLEARS_GRADIENTS, CallKind.SCALES_GRADIENTS)
_LEAVE_OUT = Entry()  # the call belongs to an update that was dropped
_SETUP = Entry()  # the call builds, initialises, moves or loads a model
_STORING = frozenset({"empty", "empty_like", "empty_strided", "new_empty", "full", "tensor", "to", "clone"})
_SUMS = frozenset({"add", "sub", "__add__", "__sub__", "subtract"})
_OUTPUTS: dict[CallKind, type[Made]] = {CallKind.WRITES: Alias}  # such a call returns its target
_UNPICKLING = frozenset({"empty", "tensor"})
_OPS_OF_A_LAYER = 10  # roughly, forward and backward; the segmenter bounds a run by its ops
_TRANSFORMED = "it used a transform of torch.func outside any module"
_UPDATE_INSIDE = "its compiled code updated the weights"


class Watcher:
    """The hooks call `call` with the function mode lifted. While `inside` is true, they pass everything through."""

    def __init__(self, runtime: Runtime, attachment: Attachment, in_script: bool) -> None:
        self.runs = LightRuns(runtime, attachment, in_script)
        self.updates = Updates(self.runs)
        self.tracer = self.runs.tracer
        self.inside = False
        self.in_closure = False  # of an optimizer, where no run can end
        self._in_script = in_script
        self._routine: Routine | None = None
        self._finder = RoutineFinder()
        self._writes = Writes(self.runs, self.updates)
        self._segmenter, self._full = self.runs.segmenter, self.runs.full
        self._weight_writes: list[int] = []  # before a compiled function
        self._updates_inside: dict[int, bool] = {}  # whether each compiled function's last call updated the weights
        self._saved_update = False  # whether the weights and the optimizers' state were copied before it

    def call(self, callee: Callee, function: Function, args: Any, kwargs: Any, caller: FrameType | None) -> Any:
        """Make the program's call. For a module, `function` takes it as its first argument."""
        runs, stack, routine = self.runs, capture_stack(caller), self._routine
        self.inside = True
        try:
            if routine is None and (calls := runs.step.calls) and stack == calls[0].stack:
                routine = runs.safely(self._begin_routine)
            if routine is not None:
                try:
                    if (result := routine.call(function, args, kwargs, stack)) is not DIFFERS:
                        return result
                    routine.is_intact = False
                finally:
                    if not routine.is_intact:
                        runs.safely(self._end_routine)
            entry = runs.safely(self._before, callee, function, args, kwargs, stack)
            if runs.step.is_routine:
                self._note_call(callee, entry, args, kwargs)
            if entry is _LEAVE_OUT:
                return args[0]
            if entry is _SETUP:
                return self._call_in_setup(callee, function, args, kwargs, stack)
            result = self._full.call(stack, function, args, kwargs) if self._full.is_on else function(*args, **kwargs)
            if entry is not None:
                runs.safely(self._after, entry, args, kwargs, result)
            return result
        finally:
            self.inside = False

    def _note_call(self, callee: Callee, entry: Entry | None, args: Any, kwargs: Any) -> None:
        """Add a call to those that a routine would repeat, or note that no routine could."""
        step = self.runs.step
        if entry in (None, _LEAVE_OUT, _SETUP) or self._full.is_on or step.tape.lost or not _can_repeat(entry, args):
            step.is_routine = False
            return
        kind, model = entry.callee.kind, entry.model
        weights = self.runs.weights() if kind is CallKind.SCALES_GRADIENTS else None
        training, is_random = model is not None and entry.training, entry.random is not None
        step.calls.append(
            Call(entry.function, entry.stack, callee, kind, entry.modes, is_random, model, training, weights)
        )

    def _begin_routine(self) -> Routine | None:
        """The open run's first call is about to be made again."""
        runs, ended = self.runs, self.runs.step
        # In any other stage, where the run ends would depend on the tensors too.
        may_end = self._in_script and not self.in_closure and self._segmenter.stage in STAGES_THAT_MAY_END
        if may_end and ended.is_routine and self._finder.is_due(ended):
            self.finish()
            if ended.is_routine and ended.run and not ended.run.watched and runs.is_calm:
                self._routine = Routine(runs, self.updates, ended)
        return self._routine

    def _end_routine(self) -> None:
        routine, self._routine = self._routine, None
        if routine is not None:
            self._finder.routine_ended(routine)
            routine.catch_up(self._tape_made_call)
            if self.runs.step.run and not self.runs.step.is_reported:
                self.runs.trace_if_asked()

    def _tape_made_call(
        self, call: Call, args: Any, kwargs: Any, random: RandomState | None, result: list[Any]
    ) -> None:
        """For a call that a routine has made. The grad mode, and its module's mode, may have changed since."""
        assert call.function is not None
        with ExitStack() as undo:
            undo.enter_context(torch.set_grad_enabled(call.modes.grad))
            if call.model and call.model.module.training != call.training:
                undo.callback(setattr, call.model.module, "training", not call.training)
                call.model.module.training = call.training
            entry = self._before(call.callee, call.function, args, kwargs, call.stack)
        if entry is not None:
            entry.modes, entry.random = call.modes, random
            if result:
                self._after(entry, args, kwargs, result[0])

    def break_routine(self) -> None:
        """Call before anything happens that is neither a `call` nor an update, since no routine would repeat it."""
        self._end_routine()
        self._finder.forget()
        self.runs.step.is_routine = False
        self.runs.step.calls = []

    def before_update(self, optimizer: torch.optim.Optimizer, stack: RawStack, has_closure: bool) -> None:
        if self._routine and not has_closure and self._routine.expects_update(optimizer, stack):
            return
        self._end_routine()
        if has_closure:
            self._before_closure_step(optimizer)
        if optimizer not in self.runs.optimizers:
            self.updates.optimizer_seen(optimizer)
        self.runs.start("training step")
        if not has_closure:
            self.updates.before_optimizer(optimizer, stack, 0)

    def after_update(self, optimizer: torch.optim.Optimizer, stack: RawStack) -> None:
        if not (self._routine and self._routine.updated()):
            self._end_routine()
            self.updates.after_optimizer(optimizer, stack)

    def _call_in_setup(self, callee: Callee, function: Function, args: Any, kwargs: Any, stack: RawStack) -> Any:
        """For a call that builds a model after the program's set-up. If it computes a NaN or an Inf, it is traced."""
        runs, result = self.runs, function(*args, **kwargs)
        if runs.safely(self._has_computed_nonfinite, callee, kwargs, result):
            runs.safely(runs.trace_from_here)
            return self._full.call(stack, function, args, kwargs)
        return result

    def _has_computed_nonfinite(self, callee: Callee, kwargs: Any, result: Any) -> bool:
        """False for a call that could not be made again without harm."""
        if callee.kind is not _COMPUTES or callee.is_random or callee.name in _STORING or writes_in_place(kwargs):
            return False
        step = self.runs.step
        is_watched = not step.is_reported and (step.run is None or step.plan.level)
        return bool(is_watched) and is_readable(result) and not self.tracer.builder.reader.finite(result)

    def finish(self, last: bool = False, error: BaseException | None = None) -> None:
        self._finder.run_ended(self.runs.step)
        if not self.updates.is_by_hand:
            self.runs.finish(last, error)
            return
        try:
            self.updates.end_update_by_hand()
        except BaseException:
            self.runs.step.is_reported = True
            raise
        finally:
            self.runs.finish(last, error)

    def _before_closure_step(self, optimizer: torch.optim.Optimizer) -> None:
        event = events.ClosureStep(id(optimizer))
        if self._in_script and self._segmenter.ends_run(event):
            self.finish()
        self._segmenter.report(event)

    def _before(self, callee: Callee, function: Function, args: Any, kwargs: Any, stack: RawStack) -> Entry | None:
        kind, site = callee.kind, stack.site()
        if is_tracing():
            return None
        if self.tracer.sites.is_setup(site, stack):
            return None if self._full.is_on else _SETUP
        if is_transforming():
            self.runs.step.tape.lose(_TRANSFORMED)
            return None
        if kind is _MODEL:
            return self._before_module(function, args, kwargs, stack, site)
        if kind is _COMPUTES or kind is _WRITES:
            writes = kind is _WRITES or (bool(kwargs) and writes_in_place(kwargs))
            self._before_op(args, kwargs, site, writes)
            if writes:
                if not self._writes.before_write(callee, args, kwargs, stack):
                    return _LEAVE_OUT
            elif callee.name in _SUMS and self._writes.computes_new_weight(args):
                self.updates.by_hand(callee.name, args[0], args[1:], stack)
                if self.runs.step.is_dropped:
                    return _LEAVE_OUT
        elif kind is _COMPILED:
            return self._before_compiled(callee, function, args, kwargs, stack, site)
        elif kind is _BACKWARD:
            self._before_backward(callee, args, kwargs)
        elif kind is _READS_OUT:
            self._segmenter.report(events.ValueRead())
        elif kind is CallKind.SCALES_GRADIENTS or kind is CallKind.CLEARS_GRADIENTS:
            self.runs.measure_gradients()
            if kind is CallKind.CLEARS_GRADIENTS:
                self._writes.gradients_cleared()
        tape = self.runs.step.tape
        entry = tape.add(callee, function, args, kwargs, stack)
        if len(tape.entries) == 1 and entry.random is None and not self._segmenter.is_past_backward:
            entry.random = random_state()
        return entry

    def _before_op(self, args: Any, kwargs: Any, site: object, writes: bool) -> None:
        segmenter, runs = self._segmenter, self.runs
        segmenter.ops += 1
        if not self._in_script:
            return
        continues = writes or segmenter.stage not in STAGES_THAT_MAY_END or self._continues_run(args, kwargs)
        event = events.TopLevelOp(site, continues)
        if not self.in_closure and segmenter.ends_run(event):
            self.finish()
        # Once there is a model, the run starts at its call, whose arguments are then the feeds.
        if runs.step.run is None and not self.tracer.has_models and tensors_in(args):
            runs.start("top-level code")
        segmenter.report(event)

    def _continues_run(self, args: Any, kwargs: Any) -> bool:
        """Whether a call reads a weight, or what this run made, other than to begin a new forward pass."""
        step, continues = self.runs.step, False
        for native in tensors_in([*args, *kwargs.values()] if kwargs else args):
            if native.requires_grad and native.is_leaf:
                if torch.is_grad_enabled():
                    return False
                continues = True
            made = step.tape.made.get(id(native)) or step.made_earlier.get(id(native))
            continues |= made is not None and made() is native
        return continues

    def _before_backward(self, callee: Callee, args: Any, kwargs: Any) -> None:
        runs = self.runs
        # Under create_graph=True the gradient feeds a later loss, as in a gradient penalty, so this is still forward.
        if not kwargs.get("create_graph"):
            self._segmenter.report(events.Backward())
        runs.start("training step")
        step = runs.step
        if callee.name == "backward":
            step.has_new_gradients, step.gradients_were_read = True, False
            step.saved_before_backward = len(step.tape.saved)

    def _before_module(self, function: Function, args: Any, kwargs: Any, stack: RawStack, site: object) -> Entry:
        runs, module = self.runs, args[0]
        model = runs.models.known.get(id(module)) or runs.models.add(module)
        if model.parameters:
            self.tracer.model_made()
        if model.parameters or not (self.tracer.has_models and model.name):
            callee, feeds = model.callee, partial(named_arguments, module.forward, args[1:], kwargs)
            if self._in_script:
                self._model_called(id(module), site, module.training, args, kwargs, model, feeds)
            else:
                runs.reporter.module_called_in_wrapper(module)
        else:  # a loss or a transform is treated as top-level code
            callee = model.callee_without_weights
            self._before_op(args[1:], kwargs, site, writes=False)
        entry = self._tape_with_state(callee, function, args, kwargs, stack, (model,))
        entry.model, entry.training = model, module.training
        return entry

    def _model_called(
        self, key: int, site: object, training: bool, args: Any, kwargs: Any, model: Model | Callee, feeds: Any
    ) -> None:
        runs, segmenter = self.runs, self._segmenter
        records_graph = torch.is_grad_enabled()
        # Only in the middle of a forward pass does it matter what the call reads.
        is_forward = records_graph and segmenter.stage is Stage.FORWARD
        takes_graph = is_forward and any(native.grad_fn for native in tensors_within((args, kwargs)))
        event = events.ModuleCall(key, site, takes_graph, records_graph, training)
        if not self.in_closure and segmenter.ends_run(event):
            self.finish()
        is_training = records_graph and training and runs.reporter.trains
        segmenter.report(event)
        weights = model.named_weights if isinstance(model, Model) else tuple
        runs.start("training step" if is_training else f"{model.name}()", feeds, weights, ends_setup=True)

    def _tape_with_state(
        self, callee: Callee, function: Function, args: Any, kwargs: Any, stack: RawStack, models: Sequence[Model]
    ) -> Entry:
        step = self.runs.step
        for model in models:
            self._segmenter.ops += _OPS_OF_A_LAYER * len(model.holders)
            step.add_model(model)
        entry = step.tape.add(callee, function, args, kwargs, stack)
        entry.random = random_state()
        return entry

    def _before_compiled(
        self, callee: Callee, function: Function, args: Any, kwargs: Any, stack: RawStack, site: object
    ) -> Entry:
        """It may be anything from one activation to a whole step, and the modules that it calls are not seen."""
        runs, natives = self.runs, tensors_within((args, kwargs))
        is_part = any(native.grad_fn for native in natives) or (self._segmenter.stage is Stage.BACKWARD and not natives)
        models = runs.models.in_program()
        if is_part or not self._in_script:
            self._before_op(args, kwargs, site, writes=not natives)
            if not natives and self._segmenter.stage is Stage.BACKWARD:  # it can only be the update
                runs.check_before_update(None)
        else:
            feeds, training = partial(named_arguments, function, args, kwargs), any(m.module.training for m in models)
            self._model_called(id(function), site, training, args, kwargs, callee, feeds)
        if runs.step.is_dropped and not natives:
            for optimizer in runs.optimizers:
                optimizer.zero_grad()
        self._weight_writes = self._count_weight_writes()
        may_update = not is_part and self._updates_inside.setdefault(id(function), True) and torch.is_grad_enabled()
        self._saved_update = may_update and self.updates.save_state(list(runs.optimizers))
        return self._tape_with_state(callee, function, args, kwargs, stack, models)

    def _count_weight_writes(self) -> list[int]:
        groups = (group["params"] for optimizer in self.runs.optimizers for group in optimizer.param_groups)
        return [write_count(weights[-1]) for weights in groups if weights]

    def _after(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        step, callee = self.runs.step, entry.callee
        tape, kind = step.tape, callee.kind
        if kind is _COMPUTES:
            natives = (result,) if type(result) is torch.Tensor else tensors_within(result)
            if callee.name in _UNPICKLING and natives and not natives[0].numel():
                natives = []  # it gets its elements from `set_`, which no function mode sees, so it is outside data
            tape.returned(entry, natives, args)
            if entry.model:
                tape.note_stored(entry, entry.model)
                for native in natives:
                    step.probe(_OUTPUT, entry, native)
            elif callee.is_test and args and type(tape.source_of(args[0])) is Made and args[0].numel() == 1:
                step.probe(Edge.KEPT, entry, args[0])
            elif callee.is_loss and natives and not (natives[0].requires_grad or natives[0].ndim):
                step.probe(_OUTPUT, entry, natives[0])
        elif kind is _MODEL or kind is _COMPILED:
            self._after_model(entry, args, kwargs, result)
        elif kind is _ALIAS:
            self._after_alias(entry, args[0], result)
        else:
            tape.returned(
                entry,
                () if result is None or kind is _READS_OUT else tensors_within(result),
                (),
                _OUTPUTS.get(kind, Made),
            )
            if kind is _READS_OUT and args:
                step.probe(Edge.READ_OUT, entry, args[0])
            elif kind is CallKind.COLLECTIVE and result is None:  # one that is still under way returns a handle
                tape.keep_received(entry, args, kwargs)
            elif kind is _BACKWARD and callee.name == "grad":
                for gradient in tensors_in(result):
                    step.probe(_OUTPUT, entry, gradient)
            if kind is _BACKWARD and step.scaler is None and args:
                for root in tensors_in(args[0]):
                    is_loss = root.numel() == 1 and (callee.name == "backward" or not entry.kwargs.get("create_graph"))
                    step.probe(Edge.LOSS if is_loss else _OUTPUT, entry, root)
                step.probe_gradients_of_inputs(entry)

    def _after_alias(self, entry: Entry, owner: torch.Tensor, result: Any) -> None:
        step = self.runs.step
        source = type(step.tape.source_of(owner))
        if entry.callee.name == "grad":
            step.gradients_were_read = True
        kind = Gradient if entry.callee.name == "grad" or source is Gradient else Made if source is Made else Alias
        step.tape.returned(entry, tensors_within(result), (), kind)

    def _after_model(self, entry: Entry, args: Any, kwargs: Any, result: Any) -> None:
        runs, segmenter = self.runs, self._segmenter
        step = runs.step
        is_single = type(result) is torch.Tensor
        outputs = (result,) if is_single else [native for _, native in named_tensors("output", result)]
        step.tape.returned(entry, outputs if is_single else tensors_within(result), args)
        if entry.model:
            step.tape.note_stored(entry, entry.model)
        differentiable = False
        for output in outputs:
            step.probe(_OUTPUT, entry, output)
            differentiable |= output.requires_grad
        step.probe_batch(entry, [*args, *kwargs.values()] if kwargs else args)
        has_updated = entry.callee.kind is _COMPILED and self._weight_writes != self._count_weight_writes()
        if entry.callee.kind is _COMPILED:
            self._updates_inside[id(entry.function)] = has_updated
        if has_updated:
            if not self._saved_update:
                step.tape.lose(_UPDATE_INSIDE)
            segmenter.report(events.Backward())
            step.has_new_gradients = True
            runs.check_before_update(None, can_hold=False)
            self.updates.check_weights(None, {}, (entry.callee.name, entry.stack))
        elif self._in_script and not self.in_closure and segmenter.stage is not Stage.BACKWARD:
            segmenter.report(events.ModuleReturn(differentiable))
            if step.nonfinite and segmenter.stage is Stage.INFERRED and step.has_nonfinite_results:
                self.finish()

    def call_untaped(self, function: Function, args: Any, kwargs: Any, caller: FrameType) -> Any:
        """For a call that no replay should repeat."""
        self.inside = True
        try:
            call = self._full.call if self._full.is_on else call_from
            return call(capture_stack(caller), function, args, kwargs)
        finally:
            self.inside = False


def _can_repeat(entry: Entry, args: Any) -> bool:
    callee, kwargs = entry.callee, entry.kwargs
    if entry.modes.autocast or callee.name == "grad":
        return False
    if callee.kind is _WRITES:
        return not kwargs and bool(args) and is_large_store(args[0])
    if callee.kind not in _REPEATABLE:
        return False
    if callee.kind is _BACKWARD:
        return bool(args) and type(args[0]) is torch.Tensor and not kwargs.get("create_graph")
    return not (kwargs and writes_in_place(kwargs))
