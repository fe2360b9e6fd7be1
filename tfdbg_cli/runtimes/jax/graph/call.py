"""One call of a jitted function."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from weakref import WeakKeyDictionary

import jax
from jax.extend.core import ClosedJaxpr, jaxpr_as_fun

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.tracer import Tracer
from tfdbg_cli.runtimes.jax import internals, stacks, trees
from tfdbg_cli.runtimes.jax.arrays import Native, is_array_type, is_sharded, to_result, to_value
from tfdbg_cli.runtimes.jax.export import export
from tfdbg_cli.runtimes.jax.graph.batches import Batches, Executables, bytes_of
from tfdbg_cli.runtimes.jax.graph.interpreter import Interpreter
from tfdbg_cli.runtimes.jax.graph.program import Context, Program
from tfdbg_cli.runtimes.jax.internals import Dispatch, intercepting
from tfdbg_cli.runtimes.jax.phases import settle_phases
from tfdbg_cli.runtimes.jax.profiler import Profiler
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.model import Node, Phase, Role, Tensor
from tfdbg_cli.trace.profile import Profile
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.values import Value

RUNTIME = Runtime("jax", GRAPH_CAPABILITIES | Capability.SOURCE | Capability.PROFILE | Capability.EXPORT, export)
SHARDED = "its arrays are sharded over several devices."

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


class JitCall(GraphCall[Sequence[Native]]):
    """Checks or replays one call. What follows from the jaxpr alone is cached, so that a later call is cheap."""

    runtime = RUNTIME

    def __init__(self, dispatch: Dispatch, link_of: Callable[[Native], NonfiniteLink | None], optimize: bool) -> None:
        """`link_of(array)` finds a non-finite array that an earlier run made."""
        jaxpr = dispatch.jaxpr
        signature = _signatures.get(jaxpr)
        if signature is None:
            signature = _signatures[jaxpr] = _Signature(dispatch)
        self._signature = signature
        self._dispatch: Dispatch | None = dispatch
        self._jaxpr, self._link_of, self._optimize = jaxpr, link_of, optimize
        self._traceback = internals.current_source().traceback  # resolved only if the call is replayed
        self._sharded = any(map(is_sharded, dispatch.arguments))
        self._links = dict(zip(signature.inputs, map(link_of, dispatch.arguments), strict=True))
        inputs = zip(signature.inputs, dispatch.arguments, jaxpr.in_avals, dispatch.donated, strict=True)
        self._feeds = {
            name: to_value(array, aval).copy() if donated else to_value(array, aval)
            for name, array, aval, donated in inputs
            if is_array_type(aval) and not self._sharded
        }
        self._batched: bool | None = None
        self.fetches, self.label = signature.fetches, f"jit({dispatch.name})"
        self.notices = [f"This run cannot be watched: {SHARDED}"] if self._sharded else []
        self.traced: Run | None = None
        self.inherited: dict[Tensor, NonfiniteLink] = {}

    @property
    def output_names(self) -> Sequence[str]:
        return self._signature.outputs

    def feeds(self) -> Mapping[str, Value]:
        return self._feeds

    @cached_property
    def _compiled(self) -> _Compiled:
        if self._sharded:
            raise Unsupported(SHARDED)
        signature, site = self._signature, stacks.site_of(self._traceback)
        if site not in signature.programs:
            # A copy, so that the cache's value does not keep its weak key alive.
            jaxpr = self._jaxpr.replace(jaxpr=self._jaxpr.jaxpr)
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
        dispatch, self._dispatch = self._dispatch, None  # the run must not keep the arguments alive
        results = dispatch.run() if self._optimize else jaxpr_as_fun(self._jaxpr)(*dispatch.arguments)
        for result in results:  # an error of the computation surfaces here
            if isinstance(result, jax.Array):
                result.block_until_ready()
        return results

    def outputs(self, result: Sequence[Native]) -> Mapping[str, Value]:
        return {
            name: to_value(array, aval)
            for name, array, aval in zip(self.output_names, result, self._jaxpr.out_avals, strict=True)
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
        with intercepting(False):
            outputs = Interpreter(program, tracer, compiled.batches if self._batched else None).run(inputs, captured)
        if run.edits and program.has_prints:
            run.notice("The function's debug prints and callbacks did not see the injected values.")
        return dict(zip(self.output_names, outputs, strict=True))

    def _parameters(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The arguments that are weights: those named as weights, or else those that a training step returns."""
        if named := [tensor for tensor in inputs if _WEIGHTS.match(tensor.name)]:
            return named
        if all(node.phase is not Phase.BACKWARD for node in self.nodes()):
            return []
        outputs = zip(self.output_names, self._jaxpr.out_avals, strict=True)
        paths = [(name.split("/"), aval.shape) for name, aval in outputs]
        returned = {("/".join(path[depth:]), shape) for path, shape in paths for depth in (1, 2) if path[depth:]}
        return [tensor for tensor in inputs if (tensor.name.partition("/")[2], tensor.shape) in returned]

    def _link_to_earlier_runs(self, inputs: Sequence[Tensor], captured: Mapping[int, Tensor]) -> None:
        arrays = self._compiled.program.captured
        links = [(tensor, self._links[tensor.name]) for tensor in inputs]
        links += [(tensor, self._link_of(arrays[slot][0])) for slot, tensor in captured.items()]
        for tensor, link in links:
            if link:
                tensor.aliases, self.inherited[tensor] = [link.alias(tensor)], link

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Native]:
        return list(map(to_result, outputs.values(), self._jaxpr.out_avals))

    def profile(self) -> Profile:
        assert self.traced is not None
        return self._compiled.profiler.profile([self.traced.feeds[name].value() for name in self._signature.inputs])
