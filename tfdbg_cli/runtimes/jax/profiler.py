"""Times a function with XLA's profiler, and maps each fused kernel back to its nodes."""

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from typing import Protocol, cast

import jax
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, jaxpr_as_fun
from jax.extend.source_info_util import new_name_stack

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import to_operand
from tfdbg_cli.runtimes.jax.graph.program import Path, Program, bodies_of, callee_of
from tfdbg_cli.runtimes.self_times import self_times
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.values import Value

_METHOD = "XLA's profiler, on one more call of the compiled function"
_TAG = re.compile(r"tfdbg_node_(\d+)")
_COMPUTATION = re.compile(r"(?:ENTRY )?%?(\S+) \(.*\{$")
_INSTRUCTION = re.compile(r"\s+(?:ROOT )?%?(\S+) = .*? ([a-z][\w-]*)\(")
_PRODUCTS = ("dot", "convolution")
_FUSED = re.compile(r"calls=%?([\w.-]+)")


class _Event(Protocol):
    """One timed span in the data of XLA's profiler."""

    name: str
    start_ns: float
    duration_ns: float


class Profiler:
    """Compiles a copy of the jaxpr in which each equation's scope is its node's number. XLA keeps those in kernels."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._numbers = {node: number for number, node in enumerate(program.nodes)}
        self._producers = {name: node for node in program.nodes for name in node.outputs}

    def profile(self, inputs: Sequence[Value]) -> Profile:
        avals = self._program.main.jaxpr.in_avals
        arrays = [to_operand(jax.device_put(value), aval) for value, aval in zip(inputs, avals, strict=True)]
        jax.block_until_ready(self._compiled(*arrays))
        session = internals.start_profiler()
        try:
            start = time.perf_counter()
            jax.block_until_ready(self._compiled(*arrays))
            wall_us = (time.perf_counter() - start) * 1e6
        finally:
            data = session.stop_and_get_profile_data()
        lines = [line for plane in data.planes for line in plane.lines]
        timings = [
            timing for thread, line in enumerate(lines) for timing in self_times(self._timings(line.events, thread))
        ]
        return Profile(wall_us, sorted(timings, key=lambda timing: timing.start_us), _METHOD)

    def _timings(self, events: Iterable[_Event], thread: int) -> Iterator[Timing]:
        for event in events:
            if event.name in self._kernels:
                yield Timing(
                    event.name, *self._kernels[event.name], event.start_ns / 1e3, event.duration_ns / 1e3, thread
                )

    @cached_property
    def _compiled(self) -> jax.stages.Compiled:
        jaxpr = cast(ClosedJaxpr, self._tagged(self._program.main.jaxpr, ()))
        shapes = [jax.ShapeDtypeStruct(aval.shape, aval.dtype) for aval in jaxpr.in_avals]
        return jax.jit(jaxpr_as_fun(jaxpr)).lower(*shapes).compile()

    @cached_property
    def _kernels(self) -> dict[str, tuple[str, tuple[str, ...]]]:
        """The opcode and the nodes of each HLO instruction. In the text, a computation precedes its callers."""
        kernels = {}
        inside: defaultdict[str, set[int]] = defaultdict(set)
        computation = ""
        for line in (self._compiled.as_text() or "").splitlines():
            if header := _COMPUTATION.match(line):
                computation = header[1]
            elif instruction := _INSTRUCTION.match(line):
                numbers = set(map(int, _TAG.findall(line)[-1:]))
                if instruction[2] in _PRODUCTS:
                    numbers |= {product for number in numbers for product in self._product_behind(number)}
                if fused := _FUSED.search(line):
                    numbers |= inside[fused[1]]
                inside[computation] |= numbers
                names = tuple(self._program.nodes[number].name for number in sorted(numbers))
                kernels[instruction[1]] = instruction[2], names
        return kernels

    def _product_behind(self, number: int) -> list[int]:
        """XLA folds a transpose into the product before it, and tags the result as the transpose. Find the product."""
        node, behind = self._program.nodes[number], []
        while node.kind in MOVING_KINDS and node.inputs and node.inputs[0] in self._producers:
            node = self._producers[node.inputs[0]]
            behind.append(self._numbers[node])
        return behind if node.kind not in MOVING_KINDS else []

    def _tagged(self, jaxpr: Jaxpr | ClosedJaxpr, path: Path) -> Jaxpr | ClosedJaxpr:
        """The copy also drops equations with no result, so that profiling does not repeat the program's prints."""
        if isinstance(jaxpr, ClosedJaxpr):
            return ClosedJaxpr(cast(Jaxpr, self._tagged(jaxpr.jaxpr, path)), jaxpr.consts)
        eqns = []
        for index, eqn in enumerate(jaxpr.eqns):
            if eqn.outvars:
                node = self._program.by_path.get((*path, index))
                tag = new_name_stack(f"tfdbg_node_{self._numbers[node]}" if node else "")
                params = self._tagged_params(eqn, (*path, index))
                eqns.append(
                    eqn.replace(
                        params=params, effects=internals.no_effects, source_info=eqn.source_info.replace(name_stack=tag)
                    )
                )
        return cast(Jaxpr, jaxpr.replace(eqns=eqns, effects=internals.no_effects))

    def _tagged_params(self, eqn: JaxprEqn, path: Path) -> dict[str, object]:
        if eqn.primitive.name == "cond":
            branches = enumerate(eqn.params["branches"])
            return {**eqn.params, "branches": tuple(self._tagged(body, (*path, n)) for n, body in branches)}
        callee = callee_of(eqn)
        bodies = list(bodies_of(eqn).values()) if callee is None else [callee]
        tagged = {id(body): self._tagged(body, (*path, number)) for number, body in enumerate(bodies)}
        return {name: tagged.get(id(value), value) for name, value in eqn.params.items()}
