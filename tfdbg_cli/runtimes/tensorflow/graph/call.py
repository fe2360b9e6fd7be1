"""One call of a TensorFlow graph, whether a session's or a function's.

Only the real call changes anything. Every replay works on the values that the variables had before it, and takes the
outputs of queues, iterators and random ops from its taps.
"""

from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext, suppress
from functools import partial
from typing import Any, NoReturn, TypeVar

import numpy as np
import tensorflow as tf

from tfdbg_cli.core.errors import TfdbgError, Unsupported, describe_exception
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.steps.events import GraphCalled
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.export import export
from tfdbg_cli.runtimes.tensorflow.flops import count_flops
from tfdbg_cli.runtimes.tensorflow.graph.interpreter import Interpreter, Unreachable
from tfdbg_cli.runtimes.tensorflow.graph.program import Instruction, InstructionKind, Program
from tfdbg_cli.runtimes.tensorflow.graph.training import training_role, update_count
from tfdbg_cli.runtimes.tensorflow.profiler import KernelTrace, failed_kernel, instruction_named
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Compute, Iteration, Mark, Node, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("tensorflow", GRAPH_CAPABILITIES | Capability.SOURCE | Capability.PROFILE | Capability.EXPORT, export)

Result = TypeVar("Result")
Taps = dict[Instruction, list[Sequence[Value]]]  # an instruction's outputs, for each time that it ran

# If its tensors fit in this, a watched call fetches them all from the real call, and does not compute them again.
_MOST_FETCHED_BYTES = 32 << 20
# Fetching stops some of TensorFlow's rewrites, so this many replays must first show that they change nothing. One is
# too few, since training starts from zeros and ones, which need no rounding.
EXACT_REPLAYS_NEEDED = 3


class TensorFlowCall(GraphCall[Result]):
    """What calls of sessions and of functions share. A subclass reads the graph, makes the call and reaches variables.

    The real call is made at most once, and as late as possible. If the user injects before then, it may never be made:
    the effects are then performed one by one, and `package` writes the replay's values to the variables.
    """

    runtime = RUNTIME
    output_names: Sequence[str]

    def __init__(self) -> None:
        self.plan = Plan()
        self._run: Run | None = None
        self._before: Mapping[str, Value] | None = None  # the variables that the real call updated, as it found them
        self._written: Sequence[str] = ()  # the variables that it wrote, if it was watched
        self._read_after: Mapping[str, Value] | None = None
        self._taps: Taps = {}
        self._outcome: Callable[[], Result] | None = None  # set by the real call: returns its result, or raises
        self._failure: Exception | None = None
        self._performed: set[tuple[str, Iteration]] = set()  # the effects that we ran in place of the real call
        self._traced: Mapping[str, Tensor] = {}
        self._kernels: KernelTrace | None = None
        self._warm_up = False
        self._read_error: Exception | None = None  # kept so that one call does not try to read the graph twice

    @abstractmethod
    def load_program(self) -> Program:
        """Read the graph, or return the Program that was read before. May raise anything."""

    @abstractmethod
    def call(self, tapped: Sequence[Instruction], taps: Taps) -> Result:
        """Make the real call, and put the outputs of `tapped` in `taps`: as many as it has, if the call fails."""

    @abstractmethod
    def read_variables(self, names: Sequence[str]) -> Mapping[str, Value]:
        """The variables' current values, leaving out any that is not initialised."""

    @abstractmethod
    def write_variable(self, name: str, value: Value) -> None: ...

    @abstractmethod
    def can_perform(self, instruction: Instruction) -> bool: ...

    @abstractmethod
    def perform(self, instruction: Instruction, values: Sequence[Value]) -> Sequence[Value]:
        """Run one effect for real."""

    @abstractmethod
    def values_of(self, result: Result) -> Sequence[Value]: ...

    @abstractmethod
    def result_of(self, values: Sequence[Value]) -> Result: ...

    def can_fetch_all(self, program: Program) -> bool:
        return bool(program.fetchable)

    def wants_figures(self) -> bool:
        return False

    def unshare(self, names: Sequence[str]) -> None:
        """Give the variables memory of their own, so that a profile does not time copies that our snapshots cause."""

    def program(self) -> Program:
        if self._read_error is None:
            try:
                return self.load_program()
            except Exception as error:
                self._read_error = error
        if isinstance(self._read_error, TfdbgError):
            raise self._read_error
        raise Unsupported(f"its graph could not be read: {describe_exception(self._read_error)}") from self._read_error

    def step_event(self, sees_later_updates: bool) -> GraphCalled:
        """What this call does for training. Ask before the real call, which changes the optimizer's count.

        If the adapter will not see the code that applies this call's gradients, computing them counts as a step.
        """
        event = GraphCalled(leaves_step_open=sees_later_updates)
        with suppress(Exception):  # the call must still be made, and a replay will say if the graph cannot be read
            program = self.program()
            is_first = program.role is None
            role = program.role = program.role or training_role(program)
            event.differentiates, event.updates = role.differentiates, role.updates
            if role.counters and (is_first or role.updates_in_loop):
                event.updates_before = update_count(self.read_variables(role.counters).values())
        return event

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
        return self._real_call()()

    def outputs(self, result: Result) -> Mapping[str, Value]:
        return {**dict(zip(self.output_names, self.values_of(result), strict=True)), **self._after}

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        return self.trace_from(tracer, {**tracer.run.graph.weights, **tracer.run.feeds})

    def trace_from(self, tracer: Tracer, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
        """Replay the graph. `stored` gives the feeds and the variables, by their names in the Program."""
        program, run = self.program(), tracer.run
        for notice in program.notices:
            run.notice(notice)
        effects = _ReplayEffects(self, run)
        is_first = run is self._run and not self._traced
        if is_first and self._fetches_all(program):
            self._real_call(program.fetchable)
            effects.values = {
                instruction: times[0]
                for instruction, times in self._taps.items()
                if instruction.kind is InstructionKind.PURE
            }
            tracer.defer_statistics = True
        interpreter = Interpreter(tracer, stored, {*program.read, *program.written}, effects)
        interpreter.run(program.block)
        wanted = dict(zip(self.output_names, program.block.outputs, strict=True))
        wanted.update((name, name) for name in program.written)
        if missing := [name for name in wanted.values() if name not in interpreter.live]:
            self._fail_as_real_call(tracer, interpreter.live, missing[0])
        outputs = {name: interpreter.live[source] for name, source in wanted.items()}
        if run is self._run:
            self._traced = outputs
            if not (effects.values or run.edits or self._performed or program.rounds_differently):
                self._compare_bits(program, run)
            if self.plan.profile:
                count_flops(run.executions)
        return outputs

    def package(self, outputs: Mapping[str, Value]) -> Result:
        program = self.program()
        if self._outcome is None and self._can_perform_all():
            self._perform_deferred()
        else:
            self._real_call()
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

    def effect(
        self, run: Run, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration, turn: int
    ) -> Compute:
        """How a replay gets the outputs of an effect that it has met `turn` times before."""
        has_taps = any(map(self.can_tap, instruction.op.outputs))
        if self._outcome is None and self._can_perform_all():
            # An effect with no outputs is deferred, since the user may yet inject into its inputs.
            if has_taps and (self._performed or run.edits):
                return partial(self._perform, instruction, iteration)
        elif run.edits and _depends_on_edit(inputs):
            run.notice(
                f"{instruction.node.name} runs only once, in the program's own call: it does not get injected values."
            )
        if (has_taps or len(instruction.node.outputs) > len(instruction.op.outputs)) and not self._performed:
            self._real_call()
        changed = [
            self._after[name] for name in instruction.node.outputs[len(instruction.op.outputs) :] if name in self._after
        ]
        if (failure := self._failure) and self._failed_instruction() is instruction:
            return partial(_raise, failure)
        if turn < len(times := self._taps.get(instruction, ())):
            return lambda values: [*times[turn], *changed]
        if instruction.node.kind is OpKind.RANDOM:
            return partial(
                kernels.compute, instruction.node.op, kernels.flat(instruction.attributes), len(instruction.op.outputs)
            )
        if not has_taps:
            return lambda values: [*(kernels.opaque(tensor.dtype.name) for tensor in instruction.op.outputs), *changed]
        if self._failure:
            raise Unreachable
        return partial(
            _raise, Unsupported(f"The program's own call gave no value for this run of {instruction.node.name}.")
        )

    def times_run(self, instruction: Instruction) -> int:
        self._real_call()
        return len(self._taps.get(instruction, ()))

    def can_tap(self, tensor: tf.Tensor) -> bool:
        return tensor.dtype.as_datatype_enum not in kernels.OPAQUE_TYPES

    def _real_call(self, fetched: Sequence[Instruction] = ()) -> Callable[[], Result]:
        """Make the real call unless it has been made. Returns a function that gives its result, or raises its error."""
        if self._outcome:
            return self._outcome
        program, tapped = None, list(fetched)
        with suppress(Unsupported):
            program = self.program()
            # Tap even an unwatched call. Each copy of a function has its own seeded random streams, so every call
            # must use the same copy.
            tapped += [
                instruction
                for instruction in program.effects
                if instruction.tappable and any(map(self.can_tap, instruction.op.outputs))
            ]
            self._warm_up, program.calls = not program.calls, program.calls + 1
        watched = program if self.plan.level > Level.UNWATCHED or self.wants_figures() else None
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
            self._written = watched.written
            if self._failure or self.plan.needs_every_op:
                self._read_after = self._snapshot(self._written)
        return self._outcome

    @property
    def _after(self) -> Mapping[str, Value]:
        """The variables that the real call wrote, as it left them. The first use must come before the run ends."""
        if self._read_after is None and self._written:
            self._read_after = self._snapshot(self._written)
        return self._read_after or {}

    def _snapshot(self, names: Sequence[str]) -> Mapping[str, Value]:
        try:
            return self.read_variables(names)
        except Exception as error:  # the program's call must still be made
            assert self._run
            reason = f"The variables could not be read, so are not checked: {describe_exception(error)}"
            self._run.missed(Unseen("the variables", reason, cut_short=True))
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
        """Note whether the replay matched the real call bit for bit, which `_fetches_all` goes by."""
        outcome = self._real_call()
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

    def _perform(self, instruction: Instruction, iteration: Iteration, values: Sequence[Value]) -> Sequence[Value]:
        self._perform_deferred()
        self._performed.add((instruction.node.name, iteration))
        return self.perform(instruction, values)

    def _perform_deferred(self) -> None:
        """Perform the effects that were deferred."""
        assert self._run
        waiting = {
            instruction.node: instruction for instruction in self.program().effects if not instruction.op.outputs
        }
        if not waiting:
            return
        for execution in self._run.executions:
            key = execution.node.name, execution.iteration
            if execution.node in waiting and key not in self._performed:
                self._performed.add(key)
                self.perform(waiting[execution.node], [tensor.value() for tensor in execution.inputs])

    def _failed_instruction(self) -> Instruction | None:
        return instruction_named(failed_kernel(self._failure), self.program().by_kernel) if self._failure else None

    def _fail_as_real_call(self, tracer: Tracer, live: Mapping[str, Tensor], missing: str) -> None:
        """Fail at the node that the real call's error names, though the replay could not get that far."""
        self._real_call()
        instruction = self._failed_instruction()
        if instruction is None or self._failure is None:
            raise Unsupported(f"The replay gave no value for {missing}.")
        inputs = [live[name] for name in instruction.node.inputs if name in live]
        tracer.execute(instruction.node, inputs, partial(_raise, self._failure), aliases=[])


class _ReplayEffects:
    """The EffectSource of one replay. It counts how often the replay has met each effect."""

    def __init__(self, call: TensorFlowCall[Any], run: Run) -> None:
        self.values: Mapping[Instruction, Sequence[Value]] = {}
        self._call, self._run = call, run
        self._turns: Counter[Instruction] = Counter()

    def effect(self, instruction: Instruction, inputs: Sequence[Tensor], iteration: Iteration) -> Compute:
        self._turns[instruction] += 1
        return self._call.effect(self._run, instruction, inputs, iteration, self._turns[instruction] - 1)

    def runs_again(self, instruction: Instruction) -> bool:
        return self._turns[instruction] < self._call.times_run(instruction)


def _all_values_fit(run: Run) -> bool:
    values = [tensor.cached_value for tensor in run.tensors if tensor.cached_value is not None]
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


def _raise(error: Exception, *_: object) -> NoReturn:
    raise error
