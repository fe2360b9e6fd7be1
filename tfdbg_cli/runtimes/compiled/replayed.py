"""Compares a compiled call with its node-by-node replay, for the runtimes that `runtimes/graph/` drives."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from functools import cache, cached_property, partial
from typing import Any

import numpy as np

from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.compiled.bisection import bisect
from tfdbg_cli.runtimes.compiled.faults import add_fault, nonfinite_when_compiled
from tfdbg_cli.runtimes.compiled.graph import COMPILED_CODE, CapturedGraph, Outcome, active_listener
from tfdbg_cli.trace.model import Alias, Execution, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, all_finite, dtype_name, is_inexact

Computation = Callable[..., list[Any]]  # from native tensors to native tensors


class Compiler(ABC):
    """How an adapter builds and runs a part of a call's graph."""

    name = "XLA"
    compiled_the_replay = False  # whether the replay ran in compiled batches, and so may share the compiler's fault
    draws_like_the_replay = True  # whether compiled random ops give the numbers that the replay has

    @abstractmethod
    def can_apply(self, execution: Execution) -> bool:
        """Whether `apply` can repeat it. If not, its outputs are taken from the replay."""

    @abstractmethod
    def apply(self, execution: Execution, operands: Sequence[Any], widen: bool) -> Sequence[Any]:
        """Apply its op to natives or numpy arrays; with `widen`, in float64 in place of any narrower float."""

    @abstractmethod
    def run_compiled(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]: ...

    @abstractmethod
    def run_in_float64(self, computation: Computation, inputs: Sequence[Value]) -> Sequence[Value]: ...


def check_compiled_call(run: Run, compiler: Compiler) -> None:
    """Call once the run has the program's own results. It places any NaN that only they have, or tells `diff`."""
    listener = active_listener()
    if listener is None:
        if (run.disagreement or compiler.compiled_the_replay) and not run.edits:
            place_faults(run, run.executions, run.results, compiler)
    elif not run.executions or any(execution.error for execution in run.executions):
        listener.missed(Unseen(COMPILED_CODE, f"{run.label} could not be run op by op."))
    elif not compiler.draws_like_the_replay and any(node.kind is OpKind.RANDOM for node in run.nodes()):
        listener.missed(Unseen(COMPILED_CODE, f"{run.label} draws other random numbers under {compiler.name}."))
    else:
        listener.called(ReplayedGraph(run, run.executions, run.results, compiler))


def place_faults(run: Run, executions: Sequence[Execution], results: Sequence[Tensor], compiler: Compiler) -> None:
    """Give an origin to the results of one call that are finite op by op, and not in the compiled code."""
    faulty = [result for result in results if result.is_nonfinite()]
    if not compiler.compiled_the_replay:
        faulty = [result for result in faulty if not _replayed(result).is_nonfinite()]
    if not faulty:
        return
    graph = ReplayedGraph(run, executions, results, compiler)
    outcomes = [outcome for outcome in graph.outcomes(False) if all_finite(outcome.eager)]
    if wrong := nonfinite_when_compiled(outcomes):
        fault = add_fault(run, bisect(graph, wrong[0], nonfinite_when_compiled), compiler.name)
        for result in faulty:
            if any(outcome.name == result.name for outcome in wrong):
                result.aliases = [Alias(fault, exact=False)]


def _replayed(result: Tensor) -> Tensor:
    """The replay's tensor for a result. Where the two disagree, the result is a later version of it."""
    is_later = result.producer is None and len(result.aliases) == 1 and not result.aliases[0].exact
    return result.aliases[0].tensor if is_later else result


def _source(tensor: Tensor) -> Tensor:
    """The tensor itself, or the one that it passes on whole, as the result of an inner call does."""
    while len(tensor.aliases) == 1:
        alias = tensor.aliases[0]
        if not alias.exact or alias.take or alias.put or alias.tensor.iteration or tensor.role is not Role.COMPUTED:
            break
        tensor = alias.tensor
    return tensor


class ReplayedGraph(CapturedGraph):
    """The gradients that a compiled function computes are among its results, so it has no separate backward pass."""

    def __init__(
        self, run: Run, executions: Sequence[Execution], results: Sequence[Tensor], compiler: Compiler
    ) -> None:
        self.runtime, self.label, self.compiler = run.runtime, run.label or "the function", compiler.name
        self._compiler = compiler
        self._results = {result: _source(_replayed(result)) for result in results}
        needed, self._executions = set(self._results.values()), list[Execution]()
        for execution in reversed(executions):
            if needed.intersection(execution.outputs) and not execution.iteration:
                self._executions.insert(0, execution)
                needed.update(map(_source, execution.inputs))
        self.nodes = [execution.node for execution in self._executions]
        self.dtypes = {tensor.dtype for tensor in needed}

    @cached_property
    def _eager(self) -> dict[Tensor, Value]:
        """Computed again, since a replay may compile ops in batches, and a result holds the program's own value."""
        values: dict[Tensor, Value] = {}
        for execution in self._executions:
            if execution.rerun:
                operands = [_value(values, _source(tensor)) for tensor in execution.inputs]
                values.update(zip(execution.outputs, execution.rerun(operands), strict=True))
        return values

    def outcomes(self, backward: bool) -> Sequence[Outcome]:
        if backward:
            return ()
        results = [result for result in self._results if result.value().dtype.kind not in "OUST"]
        sources = [self._results[result] for result in results]
        outcomes = self._compared(self._executions, sources, [result.value() for result in results])
        return [Outcome(result.name, *rest) for result, rest in zip(results, outcomes, strict=True)]

    def outcomes_of_first(self, count: int, backward: bool) -> Sequence[Outcome]:
        first, later = self._executions[:count], self._executions[count:]
        # What an op reads also leaves the compiled part if the op cannot be in it, as a write to a variable cannot.
        outside = [*later, *(execution for execution in first if not self._compiler.can_apply(execution))]
        read = {_source(tensor) for execution in outside for tensor in execution.inputs} | set(self._results.values())
        made = (tensor for execution in first if self._compiler.can_apply(execution) for tensor in execution.outputs)
        outputs = [tensor for tensor in made if tensor in read]
        compiled = self._compiler.run_compiled(*self._computation(first, outputs, widen=False))
        outcomes = self._compared(first, outputs, compiled)
        return [Outcome(tensor.name, *rest) for tensor, rest in zip(outputs, outcomes, strict=True)]

    def operands(self, node: Node) -> Sequence[Tensor]:
        return self._executions[self.nodes.index(node)].inputs

    def _compared(
        self, executions: Sequence[Execution], outputs: Sequence[Tensor], compiled: Iterable[Value]
    ) -> list[tuple[Value, Value, Callable[[], Value | None], Node | None]]:
        @cache
        def in_float64() -> dict[Tensor, Value]:
            with suppress(Exception):  # some op has no float64 kernel
                values = self._compiler.run_in_float64(*self._computation(executions, outputs, widen=True))
                return dict(zip(outputs, values, strict=True))
            return {}

        def exact(tensor: Tensor) -> Value | None:
            return in_float64().get(tensor)

        return [
            (_value(self._eager, tensor), value, partial(exact, tensor), _maker(tensor))
            for tensor, value in zip(outputs, compiled, strict=True)
        ]

    def _computation(
        self, executions: Sequence[Execution], outputs: Sequence[Tensor], widen: bool
    ) -> tuple[Computation, list[Value]]:
        """A function of what these executions read, and its arguments. Literals stay inside, for a compiler to fold."""
        applied = list(filter(self._compiler.can_apply, executions))
        made = {tensor for execution in applied for tensor in execution.outputs}
        read = dict.fromkeys([*(_source(tensor) for execution in applied for tensor in execution.inputs), *outputs])
        given = {tensor: _value(self._eager, tensor) for tensor in read if tensor not in made}
        if widen:
            given = {tensor: _in_float64(value) for tensor, value in given.items()}
        inputs = [tensor for tensor in given if not _is_literal(tensor)]

        def compute(*arguments: Any) -> list[Any]:
            natives: dict[Tensor, Any] = given | dict(zip(inputs, arguments, strict=True))
            for execution in applied:
                operands = [natives[_source(tensor)] for tensor in execution.inputs]
                natives.update(zip(execution.outputs, self._compiler.apply(execution, operands, widen), strict=True))
            return [natives[tensor] for tensor in outputs]

        return compute, [given[tensor] for tensor in inputs]


def _value(values: Mapping[Tensor, Value], tensor: Tensor) -> Value:
    return values[tensor] if tensor in values else tensor.value()


def _maker(tensor: Tensor) -> Node | None:
    return tensor.producer.node if tensor.producer else None


def _is_literal(tensor: Tensor) -> bool:
    """Integers count too, since a shape or an axis must be known when the graph is compiled."""
    is_constant = tensor.role is Role.CONSTANT or bool(tensor.producer and not tensor.producer.inputs)
    return is_constant or (tensor.producer is not None and not is_inexact(tensor.dtype))


def _in_float64(value: Value) -> Value:
    return value.astype(np.float64) if dtype_name(value).startswith(("float", "bfloat")) else value
