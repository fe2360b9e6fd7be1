"""One call of a jitted function."""

import re
from collections.abc import Hashable, Mapping, Sequence
from functools import cache, cached_property
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.core.unseen import Unseen, warn
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.eager.identities import Identities
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.jax import internals, stacks, trees
from tfdbg_cli.runtimes.jax.arrays import (
    Native,
    delete_all,
    is_array_type,
    is_deleted,
    is_sharded,
    to_result,
    to_value,
)
from tfdbg_cli.runtimes.jax.export import export
from tfdbg_cli.runtimes.jax.graph.batches import Batches, Executables, bytes_of
from tfdbg_cli.runtimes.jax.graph.compiler import JaxCompiler
from tfdbg_cli.runtimes.jax.graph.interpreter import Interpreter
from tfdbg_cli.runtimes.jax.graph.program import Context, Program
from tfdbg_cli.runtimes.jax.internals import Dispatch, intercepting
from tfdbg_cli.runtimes.jax.phases import settle_phases
from tfdbg_cli.runtimes.jax.profiler import Profiler
from tfdbg_cli.runtimes.jax.training.data_flow import data_flow_of
from tfdbg_cli.runtimes.jax.training.figures import Figures
from tfdbg_cli.runtimes.jax.training.measured import MeasuredStep, Reading
from tfdbg_cli.runtimes.jax.training.stand_in import StandIn, StoodIn
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.numpy_health import wants_figures
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.model import Node, Phase, Role, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("jax", GRAPH_CAPABILITIES | Capability.SOURCE | Capability.PROFILE | Capability.EXPORT, export)
SHARDED = "its arrays are sharded over several devices."
_ON_OTHER_HOSTS = Unseen("arrays on other hosts", "A result that other processes hold a part of was not checked.")

# A batch makes its values all at once, so dropping them early would not lower the peak.
_MOST_BYTES_KEPT = 1 << 30
_WEIGHTS = re.compile(r"(params|parameters|weights|variables|model|\w+/params)(/|$)")


class _Signature:
    """The names of a jaxpr's inputs and outputs, and what has been built from it so far."""

    def __init__(self, dispatch: Dispatch) -> None:
        given = [trees.readable(name) or "input" for name in dispatch.argument_names]
        inputs = ["captured"] * (len(dispatch.arguments) - len(given))
        inputs += trees.with_nnx_paths(given, dispatch.argument_tree)
        paths = dispatch.jaxpr.jaxpr.debug_info.safe_result_paths(dispatch.result_tree.num_leaves)
        outputs = [trees.readable("output" + path.removeprefix("result")) for path in paths]
        names = trees.unique([*inputs, *trees.with_nnx_paths(outputs, dispatch.result_tree)])
        self.inputs, self.outputs = names[: len(inputs)], names[len(inputs) :]
        self.fetches = trees.nested(dispatch.result_tree, iter(self.outputs))
        self.programs: dict[stacks.Site, _Compiled] = {}
        self.executables: Executables = {}
        self.awaits_measuring = data_flow_of(dispatch.jaxpr).differentiates
        self.measured: MeasuredStep | None = None  # made when the figures are first wanted
        self.stand_ins: dict[Hashable, StandIn] = {}  # by the options of `jit`


class _Compiled:
    """A jaxpr made ready for replay. Each call site has its own, since the nodes' stacks differ."""

    def __init__(self, program: Program, executables: Executables) -> None:
        self.program = program
        settle_phases(program.flows, program.main.outputs)
        self.batches = Batches(program.constants, executables)
        self.profiler = Profiler(program)
        instructions = program.main.instructions
        self.bytes = sum(map(bytes_of, instructions))
        self.fits_in_memory = self.bytes <= _MOST_BYTES_KEPT and not any(
            instruction.bodies for instruction in instructions
        )


_signatures: WeakKeyDictionary[ClosedJaxpr, _Signature] = WeakKeyDictionary()


@cache
def _has_many_devices() -> bool:
    return jax.device_count() > 1


class JitCall(GraphCall[Sequence[Native]]):
    """Checks or replays one call. What follows from the jaxpr alone is cached, so that a later call is cheap."""

    runtime = RUNTIME
    has_lasting_feeds = True

    def __init__(
        self,
        dispatch: Dispatch,
        identities: Identities,
        attachment: Attachment,
        figures: Figures,
        made: Sequence[Native] | None = None,
    ) -> None:
        """`identities` knows the non-finite arrays that earlier runs made. `made` is for `StandIn.run`."""
        jaxpr = dispatch.jaxpr
        signature = _signatures.get(jaxpr)
        if signature is None:
            signature = _signatures[jaxpr] = _Signature(dispatch)
        self._signature = signature
        self._dispatch: Dispatch | None = dispatch
        self.jaxpr, self._identities, self._attachment = jaxpr, identities, attachment
        self._arguments, self._donated = dispatch.arguments, dispatch.donated
        self._traceback = internals.current_source().traceback  # resolved only if the call is replayed
        self._sharded = _has_many_devices() and any(map(is_sharded, dispatch.arguments))
        self._feeds: Mapping[str, Value] | None = None
        self._batched: bool | None = None
        self._figures = figures
        self._measures = self._is_surely_finite = False
        self._name = dispatch.name
        self._reading: Reading | None = None  # of a call that was measured
        self._made, self.has_been_made = made, made is not None
        self._stood_in: StoodIn | None = None
        self.number = 0  # of its run
        self._may_repeat = False
        self._weights: dict[str, Value] = {}  # as they were before it, on a step that is sampled
        self.fetches, self.label = signature.fetches, f"jit({dispatch.name})"
        self.notices = [f"This run cannot be watched: {SHARDED}"] if self._sharded else []
        self.traced: Run | None = None
        self.inherited: dict[Tensor, NonfiniteLink] = {}

    def begin(self, run: Run, plan: Plan) -> None:
        self._measures = wants_figures(self._attachment, plan) and not self._sharded
        self.number = run.number
        self._may_repeat = plan.counts_repeats and plan.faults_only and not plan.suspects and run.rank is None

    def repeatable(self) -> StoodIn | None:
        """What stood in for the call, if that was a whole and healthy step, and nobody is waiting to edit the next."""
        if not (self._may_repeat and self._is_surely_finite and self.traced is None):
            return None
        return self._stood_in if data_flow_of(self.jaxpr).updates else None

    def _measured_step(self) -> MeasuredStep | None:
        signature = self._signature
        if signature.awaits_measuring:
            signature.awaits_measuring = False
            try:
                signature.measured = MeasuredStep(self.jaxpr, signature.inputs, signature.outputs)
            except Exception as error:  # the program's call must still be made
                warn(f"{self.label} has no health figures: {describe_exception(error)}")
        return signature.measured if signature.measured and signature.measured.has_figures else None

    @property
    def output_names(self) -> Sequence[str]:
        return self._signature.outputs

    def feeds(self) -> Mapping[str, Value]:
        """If this is first called after the run, it leaves out the arrays that the program has deleted since."""
        if self._feeds is None:
            inputs = zip(self._signature.inputs, self._arguments, self.jaxpr.in_avals, self._donated, strict=True)
            with intercepting(False):
                self._feeds = {
                    name: to_value(array, aval).copy() if donated else to_value(array, aval)
                    for name, array, aval, donated in inputs
                    if is_array_type(aval) and not (self._sharded or is_deleted(array))
                }
        return self._feeds

    def finish(self) -> None:
        """Delete the donated arguments, if a copy of the function has stood in for the one that would have."""
        if self._stood_in:
            delete_all(self._arguments, self._stood_in.donated)

    @cached_property
    def _compiled(self) -> _Compiled:
        if self._sharded:
            raise Unsupported(SHARDED)
        if any(map(is_deleted, self._arguments)) and len(self.feeds()) < len(self._arguments):
            raise Unsupported("one of its arguments had been deleted.")
        signature, site = self._signature, stacks.site_of(self._traceback)
        if site not in signature.programs:
            # A copy, so that the cache's value does not keep its weak key alive.
            jaxpr = self.jaxpr.replace(jaxpr=self.jaxpr.jaxpr)
            with intercepting(False):
                program = Program(jaxpr, Context(site), signature.inputs, signature.outputs)
            signature.programs[site] = _Compiled(program, signature.executables)
        return signature.programs[site]

    def nodes(self) -> Sequence[Node]:
        return self._compiled.program.nodes

    def weights(self) -> Mapping[str, Value]:
        program = self._compiled.program
        return {program.names[slot]: to_value(*captured) for slot, captured in program.captured.items()}

    def run(self) -> Sequence[Native]:
        assert self._dispatch is not None
        dispatch, self._dispatch = self._dispatch, None
        step = self._measured_step() if self._measures else None
        if step is None:
            return self._run_own(dispatch)
        self._weights = self._figures.weights_read(step, dispatch)
        if self._reading:  # the replay has given the figures
            return self._run_own(dispatch)
        stand_ins, options = self._signature.stand_ins, dispatch.options
        stand_in = stand_ins.get(options) or stand_ins.setdefault(options, StandIn(step, dispatch))
        may_stand_in = self._attachment.optimize and not internals.checks_for_nans()
        results, self._reading, self._stood_in = stand_in.run(dispatch, self._run_own, may_stand_in, self._made)
        return results

    def _run_own(self, dispatch: Dispatch) -> Sequence[Native]:
        if any(self._donated):
            self.feeds()  # while they can still be read
        results = dispatch.run() if self._attachment.optimize else jaxpr_as_fun(self.jaxpr)(*dispatch.arguments)
        for result in results:  # an error of the computation surfaces here
            if isinstance(result, jax.Array):
                result.block_until_ready()
                if self._sharded and not result.is_fully_addressable:
                    self.unseen = [_ON_OTHER_HOSTS]
        return results

    def health(self, result: Sequence[Native]) -> StepHealth | None:
        step, reading, weights = self._signature.measured, self._reading, self._weights
        if step and reading:
            self._reading, self._weights, self._is_surely_finite = None, {}, reading.results_are_finite
            return self._figures.of_jitted(step, reading, weights, result)
        if self._measures and self.position[0] is RunKind.EVALUATION:
            return self._figures.of_evaluation(self.jaxpr, self._name, self.output_names, result)
        return None

    def is_finite(self, result: Sequence[Native]) -> bool:
        return self._is_surely_finite or super().is_finite(result)

    def outputs(self, result: Sequence[Native]) -> Mapping[str, Value]:
        return {
            name: to_value(array, aval)
            for name, array, aval in zip(self.output_names, result, self.jaxpr.out_avals, strict=True)
            if not isinstance(array, jax.Array) or array.is_fully_addressable
        }

    def trace(self, tracer: Tracer) -> Mapping[str, Tensor]:
        compiled, plan, run = self._compiled, tracer.plan, tracer.run
        program = compiled.program
        inputs = [tracer.stored(name) for name in self._signature.inputs]
        captured = {slot: tracer.stored(program.names[slot]) for slot in program.captured}
        if self.traced is None:
            self.traced, self._batched = run, plan.level > Level.CHECK or plan.strict
            self._link_to_earlier_runs(inputs, captured)
            if plan.profile:
                for tensor in self._parameters(inputs):
                    tensor.role = Role.WEIGHT
        if run is self.traced and plan.stepping:
            self._batched = False
        if run is self.traced and self._batched and plan.budget is None and compiled.fits_in_memory:
            run.store.budget, tracer.defer_statistics = _MOST_BYTES_KEPT * 2, True
        is_before_call = run is self.traced and self._dispatch is not None
        step = self._measured_step() if self._measures and is_before_call else None
        places = step.places_in(program) if step else {}
        interpreter = Interpreter(program, tracer, compiled.batches if self._batched else None, set(places.values()))
        with intercepting(False):
            outputs = interpreter.run(inputs, captured)
            if step:
                self._reading = step.reading_of_replay({slot: interpreter.value_of(at) for slot, at in places.items()})
        if run.edits and program.has_prints:
            run.notice("The function's debug prints and callbacks did not see the injected values.")
        return dict(zip(self.output_names, outputs, strict=True))

    def _parameters(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The arguments that are weights: those named as weights, or else those that a training step returns."""
        if named := [tensor for tensor in inputs if _WEIGHTS.match(tensor.name)]:
            return named
        if all(node.phase is not Phase.BACKWARD for node in self.nodes()):
            return []
        outputs = zip(self.output_names, self.jaxpr.out_avals, strict=True)
        paths = [(name.split("/"), aval.shape) for name, aval in outputs]
        returned = {("/".join(path[depth:]), shape) for path, shape in paths for depth in (1, 2) if path[depth:]}
        return [tensor for tensor in inputs if (tensor.name.partition("/")[2], tensor.shape) in returned]

    def _link_to_earlier_runs(self, inputs: Sequence[Tensor], captured: Mapping[int, Tensor]) -> None:
        arrays = self._compiled.program.captured
        natives = [*zip(inputs, self._arguments, strict=True)]
        natives += [(tensor, arrays[slot][0]) for slot, tensor in captured.items()]
        for tensor, native in natives:
            if isinstance(link := self._identities.get(native), NonfiniteLink):
                tensor.aliases, self.inherited[tensor] = [link.alias(tensor)], link

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Native]:
        return list(map(to_result, outputs.values(), self.jaxpr.out_avals))

    def compiler(self) -> JaxCompiler:
        return JaxCompiler(self._compiled.program, bool(self._batched))

    def profile(self) -> Profile:
        assert self.traced is not None
        return self._compiled.profiler.profile([self.traced.feeds[name].value() for name in self._signature.inputs])
