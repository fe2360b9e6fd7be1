"""Divides what one thread does with JAX into runs."""

import time
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import replace
from functools import partial

import jax
import numpy as np

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.eager.builder import RunBuilder, eager_runtime
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.jax import internals, stacks, trees
from tfdbg_cli.runtimes.jax.arrays import Native, is_array_type, is_readable, is_sharded, to_result
from tfdbg_cli.runtimes.jax.eager.compiled import compare_inner_call
from tfdbg_cli.runtimes.jax.eager.ops import READER, EagerOps, summarize
from tfdbg_cli.runtimes.jax.failures import failed_execution
from tfdbg_cli.runtimes.jax.graph.call import RUNTIME, SHARDED, JitCall
from tfdbg_cli.runtimes.jax.internals import Differentiation, Dispatch, intercepting
from tfdbg_cli.runtimes.jax.phases import settle_phases
from tfdbg_cli.runtimes.jax.repeats.steps import RepeatedSteps
from tfdbg_cli.runtimes.jax.training.data_flow import data_flow_of
from tfdbg_cli.runtimes.jax.training.tracker import StepTracker
from tfdbg_cli.runtimes.links import links_to_results
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.steps.manual import on_step
from tfdbg_cli.runtimes.steps.segmenter import Stage
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.source import is_user_file
from tfdbg_cli.trace.values import Value, all_finite

EAGER_RUNTIME = eager_runtime(RUNTIME)

_EAGER_LABEL = "eager code"
_EAGER_TIMING = "a clock around each eager op and its dispatch, which the first time includes compiling it"
_SCALING = {OpKind.ADD, OpKind.SUBTRACT, OpKind.MULTIPLY, OpKind.DIVIDE}
_HEALTH_TESTS = {"isfinite", "isnan", "isinf", "is_finite"}
_MOST_UNREAD = 16


class ThreadTracer:
    """Turns the computations of the thread that made it into runs.

    A call of a jitted function, a loop, or a function given to `call` is one run. The eager ops between two such calls
    make an implicit run. The hooks call `dispatch`, `value_read` and `tracing_failed` with interception off.
    """

    def __init__(self, attachment: Attachment) -> None:
        self._attachment = attachment
        self._steps = StepTracker()
        self._builder = RunBuilder(EAGER_RUNTIME, attachment.observer, READER, self._steps.segmenter)
        self.repeats = RepeatedSteps(attachment.observer, self._steps)
        self._identities = Identities()
        self._ops = EagerOps(self._builder, self._identities)
        # Non-finite arrays that eager code made and nothing has used yet. Any left at exit count as its results.
        self._unread: dict[int, tuple[jax.Array, Tensor]] = {}
        self._failure: tuple[BaseException, Execution] | None = None
        self._has_started_a_run = False
        self._step_ends_with_call = False
        self.in_call = False
        _listen_for_steps(self)

    def dispatch(self, dispatch: Dispatch) -> Sequence[Native]:
        summary = summarize(dispatch)
        if self._unread and dispatch.name not in _HEALTH_TESTS:
            for array in dispatch.arguments:
                self._unread.pop(id(array), None)
        is_op = _is_library_op(dispatch)
        is_loop = summary.has_control and dispatch.name in ("scan", "while", "cond")
        if not self.in_call and dispatch.function and (is_loop or not is_op):
            return self.run_jitted(dispatch)
        if _is_transfer(dispatch):
            return dispatch.run()
        self.repeats.interrupt()
        transforms = internals.current_transforms()
        if not self.in_call and (self._builder.full or self._steps.begins_next_step(transforms)):
            self._finish()
        self.capture(self._steps.before, dispatch, transforms)
        results = self._run_op(dispatch, expand=not is_op or self._attachment.auditing)
        if not is_op:
            self.capture(compare_inner_call, dispatch, results)
        self.capture(self._steps.after, dispatch, results)
        return results

    def run_jitted(self, dispatch: Dispatch) -> Sequence[Native]:
        previous = self.repeats.interrupt()
        self._finish()
        self._has_started_a_run = True
        steps, attachment, call = self._steps, self._attachment, None
        try:
            call = JitCall(dispatch, self._identities, attachment, steps.figures, self.repeats.made)
            steps.call_starting(dispatch.arguments, data_flow_of(dispatch.jaxpr).differentiates)
            steps.before(dispatch)
            call.position = steps.segmenter.position
        except Exception as error:
            call, problem = None, error
            self._miss(dispatch.name, describe_exception(error))
        if call is None:
            results = dispatch.run()  # This raises if the program is at fault, as when it passes a deleted array.
            self._builder.give_up(problem)
            return results
        try:
            results = drive(call, attachment.observer, attachment.light)
            self.capture(steps.after, dispatch, results)
        finally:
            call.finish()
            steps.end_run()
        self.repeats.step_ended(call, previous)
        run = call.traced
        if run and len(run.results) == len(results):
            links = links_to_results(run, call.inherited)
            for array, tensor in zip(results, run.results, strict=True):
                if tensor in links:
                    self._identities.set(array, links[tensor])
        return results

    def call(
        self,
        function: Function,
        args: Sequence[object],
        kwargs: Mapping[str, object],
        label: str,
        *,
        is_wrapped: bool = False,
        differentiates: bool = False,
    ) -> object:
        """Run a function eagerly as one run.

        An op's error fails the run only if the user wrapped the function. Otherwise the program may yet catch it.
        """
        builder, steps, leaves = self._builder, self._steps, jax.tree.leaves((args, kwargs))
        with intercepting(False):
            self._finish()
            self.capture(steps.call_starting, leaves, differentiates)
            if differentiates:
                self.capture(steps.backward_starting, args)
            args, kwargs = self._start_call(function, args, kwargs, label)
        self.in_call = True
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            if is_wrapped:
                self._fail(error)
            raise
        else:
            with intercepting(False):
                self.capture(self._add_results, result)
                if steps.has_new_gradients:
                    self.capture(steps.gradients_returned, leaves, jax.tree.leaves(result))
            return result
        finally:
            self.in_call = False
            with intercepting(False):
                if self._step_ends_with_call:
                    self.end_step()
                elif builder.started:
                    self._finish()

    def end_step(self) -> None:
        """Carry out `tfdbg_cli.step()`. A call is always one run, so inside one the step ends when it returns."""
        if not internals.is_top_level():  # JAX is tracing the function, which it does once and not once a step
            return
        self._step_ends_with_call = self.in_call
        if not self.in_call:
            with intercepting(False):
                self.repeats.interrupt()
                self._builder.end_step(self._finish)
            self._steps.run_ended(ends_step=True)

    def call_unseen(self, function: Function, args: Sequence[object], kwargs: Mapping[str, object]) -> object:
        """Run a function that was compiled ahead of time. Only its arguments and results can be seen."""

        def call(*args: object, **kwargs: object) -> object:
            self._builder.run.notice("A function compiled ahead of time ran unwatched: call the jitted function.")
            with intercepting(False):
                return function(*args, **kwargs)

        return call(*args, **kwargs) if self.in_call else self.call(call, args, kwargs, "compiled function")

    def value_read(self, array: jax.Array) -> None:
        """The program is reading an array's numbers. A non-finite one is then a result, and ends an implicit run."""
        known, builder = self._identities.get(array), self._builder
        made_eagerly = self._unread.pop(id(array), None) is not None
        if builder.watching and (made_eagerly or (isinstance(known, Tensor) and known.producer and not known.finite)):
            builder.result(self._ops.tensor_of(array), array)
            if not self.in_call:
                self._finish()

    def name_of(self, array: object) -> str | None:
        """The name of an array that the open run has seen."""
        known = self._identities.get(array)
        return known.name if isinstance(known, Tensor) else None

    def differentiated(self, call: Differentiation) -> None:
        self.capture(self._add_figures, call)

    def _add_figures(self, call: Differentiation) -> None:
        self._builder.run.health = self._steps.figures.of_eager(call)

    def _miss(self, name: str, reason: str) -> None:
        self._builder.run.missed(Unseen(name, f"{name} ran unwatched: {reason}"))

    def tracing_failed(self, error: Exception) -> None:
        if not (self._failure and self._failure[0] is error) and (execution := failed_execution(error)):
            self._failure = error, execution

    def close(self, error: BaseException | None = None) -> None:
        """The program has ended, or has left the part that is watched."""
        builder = self._builder
        self.repeats.interrupt()
        if error:
            self._fail(error)
        elif builder.watching:
            for array, _ in self._unread.values():
                if is_readable(array):
                    builder.result(self._ops.tensor_of(array), array)
        self._unread.clear()
        if builder.run.executions and not (self._has_started_a_run or builder.started):
            builder.start(_EAGER_LABEL)
        self._finish()

    def _fail(self, error: BaseException) -> None:
        execution = self._failure[1] if self._failure and self._failure[0] is error else failed_execution(error)
        self._failure = None
        if execution:
            execution.node.name = self._builder.unique(execution.node.name)
            self._builder.run.add(execution)
            self._builder.run.fail(error)

    def _run_op(self, dispatch: Dispatch, expand: bool) -> Sequence[Native]:
        builder = self._builder
        if not builder.started and not _is_set_up(dispatch):
            builder.start(_EAGER_LABEL)
        if not builder.watching:
            return dispatch.run()
        if any(map(is_sharded, dispatch.arguments)) or not all(map(is_array_type, dispatch.jaxpr.in_avals)):
            reason = SHARDED if any(map(is_sharded, dispatch.arguments)) else "it uses a mutable reference."
            self._miss(dispatch.name, reason)
            return dispatch.run()
        readable = self._with_copies_of_donated(dispatch) if any(dispatch.donated) else dispatch
        started = time.perf_counter()
        results = list(dispatch.run())
        self.capture(self._ops.add, readable, results, started, expand)
        if not self.in_call and len(results) == 1:
            tensor = self._identities.get(results[0])
            if isinstance(tensor, Tensor) and tensor.finite is False:
                self._unread[id(results[0])] = results[0], tensor
                if len(self._unread) > _MOST_UNREAD:
                    del self._unread[next(iter(self._unread))]
        return results

    def _with_copies_of_donated(self, dispatch: Dispatch) -> Dispatch:
        """The op deletes the arrays that are donated to it, and they are read only after it has run."""
        arguments = list(dispatch.arguments)
        for position, array in enumerate(arguments):
            if dispatch.donated[position] and isinstance(array, jax.Array):
                arguments[position] = array.copy()
                if known := self._identities.get(array):
                    self._identities.set(arguments[position], known)
        return replace(dispatch, arguments=arguments)

    def capture(self, action: Callable[..., None], *arguments: object) -> None:
        """Do a piece of tfdbg's own work, whose failure must not reach the program."""
        try:
            action(*arguments)
        except jax.errors.JaxRuntimeError:  # This is the program's error, and it is raised when the result is read.
            pass
        except Exception as error:
            self._builder.give_up(error)

    def _start_call(
        self, function: Function, args: Sequence[object], kwargs: Mapping[str, object], label: str
    ) -> tuple[Sequence[object], Mapping[str, object]]:
        """Start the call's run. Returns the arguments, with any edits that the user made at run-start."""
        tree: internals.PyTreeDef
        given, tree = jax.tree.flatten((tuple(args), dict(kwargs)))
        leaves, feeds = list(given), {}
        for position, name in enumerate(trees.argument_names(function, args, kwargs)):
            if is_readable(leaves[position]):
                tensor = self._ops.tensor_of(leaves[position], name)
                tensor.write = partial(self._edit_feed, tensor, leaves, position)
                feeds[tensor] = leaves[position]
        self._has_started_a_run = True
        try:
            self._builder.start(label, feeds)
        finally:
            for tensor in feeds:
                tensor.write = None
        if all(leaf is original for leaf, original in zip(leaves, given, strict=True)):
            return args, kwargs
        edited_args, edited_kwargs = tree.unflatten(leaves)
        return edited_args, edited_kwargs

    def _edit_feed(self, tensor: Tensor, leaves: list[Native], position: int, value: Value) -> None:
        leaves[position] = to_result(value, jax.typeof(leaves[position]))
        self._identities.set(leaves[position], tensor)

    def _add_results(self, result: object) -> None:
        builder = self._builder
        if builder.watching:
            arrays = [leaf for leaf in jax.tree.leaves(result) if isinstance(leaf, jax.Array) and is_readable(leaf)]
            for array in arrays:
                builder.result(self._ops.tensor_of(array), array)
            builder.run.fetches = [tensor.name for tensor in builder.run.results]

    def _finish(self) -> None:
        """End the open run. Ops that only set things up are shown as a run only if something in them is wrong.

        An audit also hears of those between runs, where a batch is picked and noise is drawn.
        """
        self.repeats.interrupt()
        builder, run, ops = self._builder, self._builder.run, self._ops
        if not (builder.started or run.executions or run.feeds or run.notices):
            if builder.segmenter.stage is not Stage.PREPARING:  # the segmenter has heard of something all the same
                self._steps.end_run()
            return
        is_wrong = run.error or run.results or run.notices or any(tensor.finite is False for tensor in run.tensors)
        is_audited = self._attachment.auditing and self._has_started_a_run and run.executions
        if (is_wrong or is_audited) and not builder.started:
            builder.start(_EAGER_LABEL)
        self._has_started_a_run |= builder.started
        settle_phases(ops.flows, run.results)
        if ops.timings:
            run.profile = Profile(sum(timing.duration_us for timing in ops.timings), ops.timings, _EAGER_TIMING)
        ops.flows, ops.timings = [], []
        self._identities.finish(builder)
        self._steps.run_ended()


def _listen_for_steps(tracer: ThreadTracer) -> None:
    """For as long as the tracer lives, since a program may call `step()` between the calls of a wrapped function."""
    method, listening = weakref.WeakMethod(tracer.end_step), ExitStack()

    def end_step() -> None:
        if alive := method():
            alive()

    listening.enter_context(on_step(end_step))
    weakref.finalize(tracer, listening.close)


def _is_library_op(dispatch: Dispatch) -> bool:
    """Most of jax.numpy is made of small jitted functions, which are ops to the user."""
    function = dispatch.function
    while isinstance(function, partial):
        function = function.func
    if (getattr(function, "__module__", None) or "").partition(".")[0] in ("jax", "optax"):
        return True
    file = (dispatch.jaxpr.jaxpr.debug_info.func_src_info or "").partition(" at ")[2]
    return not is_user_file(file) if dispatch.inline else function is None and stacks.is_jax_file(file)


def _is_transfer(dispatch: Dispatch) -> bool:
    """Whether it only moves the program's data to a device. That data becomes a feed where it is first used."""
    if dispatch.name not in ("stage", "convert_element_type") or not isinstance(dispatch.arguments[0], np.ndarray):
        return False
    data = dispatch.arguments[0]
    return data.ndim > 0 and (dispatch.name == "stage" or not all_finite(data))


def _is_set_up(dispatch: Dispatch) -> bool:
    """Whether the op looks like making weights or a batch. Those start no run, so the first stop is at the model."""
    summary, avals = summarize(dispatch), dispatch.jaxpr.in_avals
    if not summary.computes or internals.is_random_function(dispatch.function):
        return True
    if all(getattr(aval, "size", 0) <= 1 for aval in avals):
        return True
    if summary.kind in _SCALING and any(aval.size == 1 for aval in avals):
        return True
    return any(code.co_name.strip("_").startswith("init") for code, _ in stacks.current_site())
