"""Adds eager ops to a run. An op is one node, unless it is expanded into its primitives to find a NaN or an Inf."""

import time
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from weakref import WeakKeyDictionary

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.compiled.replayed import place_faults
from tfdbg_cli.runtimes.eager.builder import RunBuilder, ViewReader
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.eager.inline import InlineTracer
from tfdbg_cli.runtimes.graph.tracer import NodeFailed
from tfdbg_cli.runtimes.jax import internals, primitives, stacks
from tfdbg_cli.runtimes.jax.arrays import Native, is_key, to_result, to_value
from tfdbg_cli.runtimes.jax.graph.compiler import JaxCompiler
from tfdbg_cli.runtimes.jax.graph.interpreter import Interpreter
from tfdbg_cli.runtimes.jax.graph.program import Context, Program, callee_of, constant
from tfdbg_cli.runtimes.jax.internals import Dispatch
from tfdbg_cli.runtimes.jax.phases import Flow
from tfdbg_cli.runtimes.user_variables import name_in, user_variables
from tfdbg_cli.trace.edits import set_value
from tfdbg_cli.trace.model import Alias, Execution, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.profile import Timing
from tfdbg_cli.trace.values import Value, all_finite, is_inexact, name_of_dtype, nonfinite_mask, widened

_PLUMBING = {*MOVING_KINDS, OpKind.CAST, OpKind.CONSTANT}


def _view(array: Native) -> Value:
    return to_value(array, jax.typeof(array))


READER = ViewReader(_view, copies=True)  # a view that is kept would stop the program from donating the array


@dataclass(frozen=True)
class Summary:
    """A dispatch seen as one op."""

    op: str
    kind: OpKind
    axes: tuple[int, ...] | None
    flops: int | None
    has_control: bool
    computes: bool  # false if it only makes, moves or tests numbers
    exponent: Value | None = None  # of a power that has it as a parameter


_summaries: WeakKeyDictionary[ClosedJaxpr, Summary] = WeakKeyDictionary()


def summarize(dispatch: Dispatch) -> Summary:
    summary = _summaries.get(dispatch.jaxpr)
    if summary is None:
        summary = _summaries[dispatch.jaxpr] = _summarize(dispatch)
    return summary


def _summarize(dispatch: Dispatch) -> Summary:
    eqns = [eqn for eqn in _equations(dispatch.jaxpr.jaxpr) if callee_of(eqn) is None]
    work = [eqn for eqn in eqns if primitives.op_kind_of(eqn) not in _PLUMBING]
    control = any(primitives.op_kind_of(eqn) is OpKind.CONTROL for eqn in work)
    arithmetic = [eqn for eqn in work if _is_arithmetic(eqn)]
    counted = [flops for eqn in work if (flops := primitives.flops_of(eqn)) is not None]
    flops = sum(counted) if counted and not control else None
    if len(main := work or eqns) == 1 and main[0].primitive.name != "select_n":
        (eqn,) = main
        kind, axes, exponent = primitives.op_kind_of(eqn), primitives.axes_of(eqn), primitives.exponent_of(eqn)
        return Summary(eqn.primitive.name, kind, axes, flops, control, bool(arithmetic), exponent)
    kind = OpKind.OTHER if arithmetic else OpKind.MOVE
    return Summary(dispatch.name.strip("_<>"), kind, None, flops, control, bool(arithmetic))


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for inner in internals.jaxprs_in_params(eqn.params):
            yield from _equations(inner)


def _is_arithmetic(eqn: JaxprEqn) -> bool:
    makes_floats = any(is_inexact(str(getattr(var.aval, "dtype", ""))) for var in eqn.outvars)
    return makes_floats and eqn.primitive.name != "select_n"


def tensor_like(name: str, array: Native, role: Role) -> Tensor:
    aval = jax.typeof(array)
    if is_key(aval.dtype) or aval.dtype == jax.dtypes.float0:
        return Tensor.of(name, _view(array).copy(), role)
    return Tensor(name, name_of_dtype(aval.dtype), aval.shape, role)


class EagerOps:
    """Adds ops to the builder's open run. The tracer takes `flows` and `timings` when the run ends."""

    def __init__(self, builder: RunBuilder, identities: Identities) -> None:
        self._builder, self._identities = builder, identities
        self.flows: list[Flow] = []
        self.timings: list[Timing] = []

    def tensor_of(self, array: Native, name: str | None = None) -> Tensor:
        """The run's tensor for an operand, entered as a feed if no op of the run made it."""
        builder = self._builder
        known = self._identities.get(array)
        if isinstance(known, Tensor):
            return known
        if name is None and not isinstance(array, jax.Array) and np.ndim(array) == 0:
            return builder.stored(constant(builder.reader.copy(array)), array)
        if name is None and not builder.reader.finite(array):
            name = next(filter(None, (name_in(variables, array) for variables in user_variables())), None)
        tensor = builder.stored(tensor_like(builder.unique(name or "array"), array, Role.FEED), array, known)
        if isinstance(array, jax.Array):  # a numpy array may be written to
            self._identities.set(array, tensor)
        return tensor

    def add(self, dispatch: Dispatch, results: list[Native], started: float, expand: bool) -> None:
        """Add an op that has run. The user may replace members of `results`."""
        builder, summary = self._builder, summarize(dispatch)
        jax.block_until_ready(results)
        duration = time.perf_counter() - started
        source = internals.current_source()
        context = Context(scopes=tuple(thread_scopes.prefix.split("/")[:-1])).inside(source)
        inputs = [self.tensor_of(array) for array in dispatch.arguments]
        finite = list(map(builder.reader.finite, results))
        first = len(builder.run.executions)
        expand = expand or summary.has_control
        outputs = None
        if not all(finite) or (expand and builder.reporting):
            outputs = self._expand(dispatch, context, inputs, results)
        if outputs is None:
            outputs = self._as_one_node(dispatch, context, inputs, results, finite)
        for array, tensor in zip(results, outputs, strict=True):
            self._identities.set(array, tensor)
        if builder.plan.profile:
            nodes = tuple(dict.fromkeys(execution.node.name for execution in builder.run.executions[first:]))
            self.timings.append(Timing(dispatch.name, summary.op, nodes, started * 1e6, duration * 1e6))

    def _as_one_node(
        self,
        dispatch: Dispatch,
        context: Context,
        inputs: Sequence[Tensor],
        results: list[Native],
        finite: Sequence[bool],
    ) -> Sequence[Tensor]:
        builder, summary = self._builder, summarize(dispatch)
        name = builder.unique(context.name_for(summary.op))
        stack = stacks.SiteStack(context.site)
        node = Node(name, summary.op, summary.kind, axes=summary.axes, phase=context.phase, stack=stack)
        outputs = [
            tensor_like(name if len(results) == 1 else f"{name}:{slot}", array, Role.COMPUTED)
            for slot, array in enumerate(results)
        ]
        for slot, tensor in enumerate(outputs):
            tensor.finite = finite[slot]
            tensor.write = partial(_replace_result, results, slot) if builder.plan.stepping else None
        self.flows.append(Flow(inputs, outputs, node, context.differentiated))
        operands = dispatch.arguments
        if summary.exponent is not None:
            inputs, operands = [*inputs, constant(summary.exponent)], [*operands, None]
            inputs[-1].finite = True
        try:
            builder.add(Execution(node, inputs, outputs, flops=summary.flops), operands, list(results))
        finally:
            for tensor in outputs:
                tensor.write = None
        return outputs

    def _expand(
        self, dispatch: Dispatch, context: Context, inputs: Sequence[Tensor], results: list[Native]
    ) -> Sequence[Tensor] | None:
        """Run the op again, primitive by primitive, and return its outputs. Returns None if that cannot be done."""
        builder, run = self._builder, self._builder.run
        names = [tensor.name for tensor in inputs]
        try:
            program = Program(dispatch.jaxpr, _inside(context, dispatch), names, claim=builder.unique)
        except Unsupported as error:
            run.notice(f"{dispatch.name} is shown as one node: {error}")
            return None
        for tensor, array in zip(inputs, dispatch.arguments, strict=True):
            if tensor.cached_value is None:
                tensor.cached_value = builder.reader.copy(array)
        captured = {slot: self.tensor_of(array, "captured") for slot, (array, _) in program.captured.items()}
        for slot, tensor in captured.items():
            tensor.cached_value = to_value(*program.captured[slot])
        tracer = InlineTracer(builder)
        first, edits, first_execution = len(run.tensors), len(run.edits), len(run.executions)
        try:
            outputs = Interpreter(program, tracer).run(inputs, captured)
        except NodeFailed:
            return None
        finally:
            for tensor in (*run.tensors[first:], *program.constants.values()):
                tensor.finite, tensor.write = not tensor.is_nonfinite(), None
        if len(run.edits) > edits:
            results[:] = [to_result(new.value(), jax.typeof(old)) for new, old in zip(outputs, results, strict=True)]
        else:
            outputs = [self._as_really_computed(*pair) for pair in zip(outputs, results, strict=True)]
            if run.disagreement:
                place_faults(run, run.executions[first_execution:], outputs, JaxCompiler(program))
        tracer.release_all()
        by_slot: dict[Hashable, Tensor] = dict(zip(program.main.inputs, inputs, strict=True))
        self._add_flows(program, by_slot, outputs)
        return outputs

    def _add_flows(self, program: Program, inputs: dict[Hashable, Tensor], outputs: Sequence[Tensor]) -> None:
        def values(slots: Sequence[Hashable]) -> list[Hashable]:
            return [inputs.get(slot) or (program, slot) for slot in slots]

        self.flows += [replace(flow, reads=values(flow.reads), writes=values(flow.writes)) for flow in program.flows]
        for slot, tensor in zip(program.main.outputs, outputs, strict=True):
            if slot not in inputs:  # an op that returns its operand has not read it
                self.flows.append(Flow(values([slot]), [tensor]))

    def _as_really_computed(self, replayed: Tensor, array: Native) -> Tensor:
        """Give a replayed output the value that the program got, and say so if their NaNs and Infs differ."""
        real = self._builder.reader.copy(array)
        if _same_nonfinite(real, replayed.value()):
            if replayed.producer:
                set_value(replayed, real)
                replayed.finite = all_finite(real)
            return replayed
        run = self._builder.run
        run.disagreement = f"Computed primitive by primitive, {replayed.name} has its NaN or Inf elsewhere."
        tensor = Tensor.of(replayed.name, real)
        tensor.version, tensor.aliases, tensor.finite = 1, [Alias(replayed, exact=False)], all_finite(real)
        run.tensors.append(tensor)
        return tensor


def _inside(context: Context, dispatch: Dispatch) -> Context:
    return context if dispatch.inline or len(dispatch.jaxpr.eqns) == 1 else context.in_function(dispatch.name)


def _same_nonfinite(one: Value, other: Value) -> bool:
    mask = nonfinite_mask(one)
    return np.array_equal(mask, nonfinite_mask(other)) and np.array_equal(
        widened(one[mask]), widened(other[mask]), True
    )


def _replace_result(results: list[Native], slot: int, value: Value) -> None:
    results[slot] = to_result(value, jax.typeof(results[slot]))
