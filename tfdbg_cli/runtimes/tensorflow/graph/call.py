"""One call of a TensorFlow graph, a session's or a function's.

The program's own call is the only one that changes anything. Every replay works on the values that the variables had
before it, and takes the outputs of queues, iterators and random ops from taps on that call.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, TypeVar

import numpy as np

from tfdbg_cli.core.errors import TfdbgError, Unsupported, describe_exception
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.export import export
from tfdbg_cli.runtimes.tensorflow.graph.interpreter import Interpreter, Unreachable
from tfdbg_cli.runtimes.tensorflow.graph.program import Kind, Program, Step
from tfdbg_cli.runtimes.tensorflow.profiler import KernelTrace, count_flops, failed_kernel, step_named
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Compute, Iteration, Mark, Node, Tensor
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("tensorflow", GRAPH_CAPABILITIES | Capability.SOURCE | Capability.PROFILE | Capability.EXPORT, export)

Result = TypeVar("Result")
Taps = dict[Step, list[Sequence[Value]]]  # the outputs of each time that a step ran

# Up to this, a watched call gives out all its tensors at once, which spares computing them a second time.
_MOST_FETCHED_BYTES = 32 << 20
# That stops some of TensorFlow's rewrites, so they must first be seen to change nothing. One run is too little
# evidence: training starts from zeros and ones, which do not round.
EXACT_REPLAYS_NEEDED = 3


class TensorFlowCall(GraphCall[Result]):
    runtime = RUNTIME
    output_names: Sequence[str]

    def __init__(self) -> None:
        self.plan = Plan()
        self._run: Run | None = None
        self._before: dict[str, Value] | None = None
        self._after: Mapping[str, Value] = {}
        self._taps: Taps = {}
        self._outcome: Callable[[], Result] | None = None  # of the program's own call, once it is made
        self._failure: Exception | None = None
        self._performed: set[tuple[str, Iteration]] = set()  # effects run one by one, in place of that call
        self._traced: Mapping[str, Tensor] = {}
        self._kernels: KernelTrace | None = None
        self._warm_up = False

    @abstractmethod
    def load_program(self) -> Program:
        """Cached. May raise anything."""

    @abstractmethod
    def call(self, tapped: Sequence[Step], taps: Taps) -> Result:
        """The program's own call. Fills `taps`, as far as it can even if the call fails."""

    @abstractmethod
    def read_variables(self, names: Sequence[str]) -> dict[str, Value]:
        """Leaves out any that is not initialised."""

    @abstractmethod
    def write_variable(self, name: str, value: Value) -> None: ...

    @abstractmethod
    def can_perform(self, step: Step) -> bool: ...

    @abstractmethod
    def perform(self, step: Step, values: Sequence[Value]) -> Sequence[Value]:
        """Run one effect for real."""

    @abstractmethod
    def values_of(self, result: Result) -> Sequence[Value]: ...

    @abstractmethod
    def result_of(self, values: Sequence[Value]) -> Result: ...

    def can_fetch_all(self, program: Program) -> bool:
        return bool(program.fetchable)

    def unshare(self, names: Sequence[str]) -> None:
        """Before a profile, which is not to include copies that our snapshots cause."""

    def program(self) -> Program:
        try:
            return self.load_program()
        except TfdbgError:
            raise
        except Exception as error:
            raise Unsupported(f"its graph could not be read: {describe_exception(error)}") from error

    def begin(self, run: Run, plan: Plan) -> None:
        self._run, self.plan = run, plan

    def nodes(self) -> Sequence[Node]:
        return self.program().nodes

    def weights(self) -> Mapping[str, Value]:
        program = self.program()
        if self._outcome and self._before is None:
            raise Unsupported("it ran unwatched, and its variables may have changed since.")
        before = self._before or {}
        return {**self.read_variables([name for name in program.read if name not in before]), **before}

    def run(self) -> Result:
        if self._performed:  # the user injected, and then took it back
            return self.package({name: tensor.value() for name, tensor in self._traced.items()})
        return self._own_call()()

    def outputs(self, result: Result) -> Mapping[str, Value]:
        return {**dict(zip(self.output_names, self.values_of(result), strict=True)), **self._after}

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        return self.trace_from(tracer, {**tracer.run.graph.weights, **tracer.run.feeds})

    def trace_from(self, tracer: Tracer, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """`stored` gives the feeds and the variables, by their names in the program."""
        program, run = self.program(), tracer.run
        for notice in program.notices:
            run.notice(notice)
        outside = _Pass(self, run)
        is_first = run is self._run and not self._traced
        if is_first and self._fetches_all(program):
            self._own_call(program.fetchable)
            outside.values = {step: times[0] for step, times in self._taps.items() if step.kind is Kind.PURE}
            tracer.defer_statistics = True
        interpreter = Interpreter(tracer, stored, {*program.read, *program.written}, outside)
        interpreter.run(program.block)
        wanted = dict(zip(self.output_names, program.block.outputs, strict=True))
        wanted.update((name, name) for name in program.written)
        if missing := [name for name in wanted.values() if name not in interpreter.live]:
            self._blame(tracer, interpreter.live, missing[0])
        outputs = {name: interpreter.live[source] for name, source in wanted.items()}
        if run is self._run:
            self._traced = outputs
            if not (outside.values or run.edits or self._performed or program.rounds_differently):
                self._compare_bits(program, run)
            if self.plan.profile:
                count_flops(run.executions)
        return outputs

    def package(self, outputs: Mapping[str, Value]) -> Result:
        program = self.program()
        if self._outcome is None and self._can_perform_all():
            self._catch_up()
        else:
            self._own_call()
        assert self._run
        weights = self._run.graph.weights
        only_read = [name for name in program.read if name in weights and weights[name].write is None]
        edited = {name: weights[name].value() for name in only_read if Mark.INJECTED in weights[name].marks}
        for name, value in (edited | {name: outputs[name] for name in program.written}).items():
            self.write_variable(name, value)
        return self.result_of([outputs[name] for name in self.output_names])

    def profile(self) -> Profile:
        if self._kernels is None:
            raise Unsupported("TensorFlow's profiler is in use by the program.")
        return self._kernels.of_graph(self.program(), self._warm_up)

    def effect(self, run: Run, step: Step, inputs: Sequence[Tensor], iteration: Iteration, turn: int) -> Compute:
        """How a pass gets the outputs of a step that it is meeting for the `turn`-th time."""
        has_taps = any(map(self.can_tap, step.op.outputs))
        if self._outcome is None and self._can_perform_all():
            # One that gives no values is put off, since the user may yet inject.
            if has_taps and (self._performed or run.edits):
                return partial(self._perform, step, iteration)
        elif run.edits and _depends_on_edit(inputs):
            run.notice(f"{step.node.name} runs only once, in the program's own call: it does not get injected values.")
        if (has_taps or len(step.node.outputs) > len(step.op.outputs)) and not self._performed:
            self._own_call()
        changed = [self._after[name] for name in step.node.outputs[len(step.op.outputs) :] if name in self._after]
        if (failure := self._failure) and self._failed_step() is step:
            return partial(_raise, failure)
        if turn < len(times := self._taps.get(step, ())):
            return lambda values: [*times[turn], *changed]
        if step.node.kind is OpKind.RANDOM:
            return partial(kernels.compute, step.node.op, kernels.flat(step.attributes), len(step.op.outputs))
        if not has_taps:
            return lambda values: [*(kernels.opaque(each.dtype.name) for each in step.op.outputs), *changed]
        if self._failure:
            raise Unreachable
        return partial(_raise, Unsupported(f"The program's own call gave no value for this run of {step.node.name}."))

    def times_run(self, step: Step) -> int:
        self._own_call()
        return len(self._taps.get(step, ()))

    def can_tap(self, tensor: Any) -> bool:
        return tensor.dtype.as_datatype_enum not in kernels.OPAQUE_TYPES

    def _own_call(self, fetched: Sequence[Step] = ()) -> Callable[[], Result]:
        """Make the program's own call unless it has been made. Returns what gives its result, or raises."""
        if self._outcome:
            return self._outcome
        program, tapped = None, list(fetched)
        with suppress(Unsupported):
            program = self.program()
            # Tapped even when unwatched: a seeded random op's state belongs to one copy of the function.
            tapped += [step for step in program.effects if step.tappable and any(map(self.can_tap, step.op.outputs))]
            self._warm_up, program.calls = not program.calls, program.calls + 1
        watched = program if self.plan.level > Level.UNWATCHED else None
        if watched:
            self._before = self._snapshot(watched.updated)
            if self.plan.profile:
                self.unshare(list(self._before))
        try:
            with KernelTrace() if self.plan.profile else nullcontext() as self._kernels:
                result = self.call(tapped, self._taps)
            self._outcome = lambda: result
        except Exception as error:
            self._failure, self._outcome = error, partial(_raise, error)
        if watched:
            self._after = self._snapshot(watched.written)
        return self._outcome

    def _snapshot(self, names: Sequence[str]) -> dict[str, Value]:
        try:
            return self.read_variables(names)
        except Exception as error:  # which must not cost the program its call
            assert self._run
            self._run.notice(f"The variables could not be read, so are not checked: {describe_exception(error)}")
            return {}

    def _fetches_all(self, program: Program) -> bool:
        plan = self.plan
        if self._outcome or plan.level < Level.STATISTICS or plan.stepping or plan.profile:
            return False
        assert self._run
        if program.rounds_differently or program.exact_replays[self._feed_shapes()] < EXACT_REPLAYS_NEEDED:
            return False
        fits = self._run.store.budget >= _MOST_FETCHED_BYTES
        return fits and not (self._run.edits or self._run.executions) and self.can_fetch_all(program)

    def _compare_bits(self, program: Program, run: Run) -> None:
        outcome = self._own_call()
        if self._failure or not (self.can_fetch_all(program) and _all_values_fit(run)):
            return
        if all(np.array_equal(real, self._traced[name].value()) for name, real in self.outputs(outcome()).items()):
            program.exact_replays[self._feed_shapes()] += 1
        else:
            program.rounds_differently = True

    def _feed_shapes(self) -> tuple[tuple[int, ...], ...]:
        return tuple(value.shape for value in self.feeds().values())

    def _can_perform_all(self) -> bool:
        return all(map(self.can_perform, self.program().effects))

    def _perform(self, step: Step, iteration: Iteration, values: Sequence[Value]) -> Sequence[Value]:
        self._catch_up()
        self._performed.add((step.node.name, iteration))
        return self.perform(step, values)

    def _catch_up(self) -> None:
        """Perform the effects that were put off."""
        assert self._run
        waiting = {step.node: step for step in self.program().effects if not step.op.outputs}
        for execution in self._run.executions if waiting else ():
            key = execution.node.name, execution.iteration
            if execution.node in waiting and key not in self._performed:
                self._performed.add(key)
                self.perform(waiting[execution.node], [tensor.value() for tensor in execution.inputs])

    def _failed_step(self) -> Step | None:
        return step_named(failed_kernel(self._failure), self.program().by_kernel) if self._failure else None

    def _blame(self, tracer: Tracer, live: Mapping[str, Tensor], missing: str) -> None:
        """Fail at the node that the real call's error names, though the replay could not get that far."""
        self._own_call()
        step = self._failed_step()
        if step is None or self._failure is None:
            raise Unsupported(f"The replay gave no value for {missing}.")
        inputs = [live[name] for name in step.node.inputs if name in live]
        tracer.execute(step.node, inputs, partial(_raise, self._failure), aliases=[])


class _Pass:
    def __init__(self, call: TensorFlowCall[Any], run: Run) -> None:
        self.values: Mapping[Step, Sequence[Value]] = {}
        self._call, self._run = call, run
        self._turns: Counter[Step] = Counter()

    def effect(self, step: Step, inputs: Sequence[Tensor], iteration: Iteration) -> Compute:
        self._turns[step] += 1
        return self._call.effect(self._run, step, inputs, iteration, self._turns[step] - 1)

    def runs_again(self, step: Step) -> bool:
        return self._turns[step] < self._call.times_run(step)


def _all_values_fit(run: Run) -> bool:
    values = [tensor.held for tensor in run.tensors if tensor.held is not None]
    return len(values) == len(run.tensors) and sum(value.nbytes for value in values) <= _MOST_FETCHED_BYTES


def _depends_on_edit(inputs: Sequence[Tensor]) -> bool:
    pending, seen = list(inputs), set(inputs)
    while pending:
        tensor = pending.pop()
        if Mark.INJECTED in tensor.marks:
            return True
        pending += (source for source in tensor.sources() if source not in seen)
        seen.update(tensor.sources())
    return False


def _raise(error: Exception, *_: object) -> Any:
    raise error
