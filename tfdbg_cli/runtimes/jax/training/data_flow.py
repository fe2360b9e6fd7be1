"""Works out, once for each jaxpr, whether it computes gradients and whether it updates weights."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var

from tfdbg_cli.runtimes.jax import internals

# What a variable was computed from, as a bit mask. The lowest bit stands for a gradient. Bit i + 1 stands for input i,
# and survives only ops that keep its shape, as those of an update do.
Sources = int
_GRADIENT = 1


@dataclass(frozen=True, slots=True)
class DataFlow:
    differentiates: bool
    updates: bool  # it returns a mix of a gradient and an input that the differentiated code read
    carried_inputs: tuple[int, ...]  # the positions of the inputs that reach a result with their shape unchanged


_data_flows: WeakKeyDictionary[ClosedJaxpr, DataFlow] = WeakKeyDictionary()


def data_flow_of(closed: ClosedJaxpr) -> DataFlow:
    flow = _data_flows.get(closed)
    if flow is None:
        inputs = [2 << position for position in range(len(closed.jaxpr.invars))]
        walk = _Walk()
        results = walk.through(closed.jaxpr, inputs)
        updates = any(sources & _GRADIENT and sources & walk.forward_inputs for sources in results)
        carried = tuple(position for position, bit in enumerate(inputs) if any(sources & bit for sources in results))
        flow = _data_flows[closed] = DataFlow(walk.differentiates, updates, carried)
    return flow


class _Walk:
    def __init__(self) -> None:
        self.differentiates = False
        self.forward_inputs: Sources = 0

    def through(self, jaxpr: Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
        """The sources of each result, given those of the inputs."""
        # A loop or a branch lists its own operands first, so its body's inputs line up with the last ones.
        known = defaultdict(int, zip(reversed(jaxpr.invars), reversed(inputs), strict=False))
        for eqn in jaxpr.eqns:
            operands = [known[atom] if isinstance(atom, Var) else 0 for atom in eqn.invars]
            known.update(zip(eqn.outvars, self._results_of(eqn, operands), strict=True))
        return [known[atom] if isinstance(atom, Var) else 0 for atom in jaxpr.outvars]

    def _results_of(self, eqn: JaxprEqn, operands: Sequence[Sources]) -> list[Sources]:
        results = [0] * len(eqn.outvars)
        _, transforms = internals.scopes_and_transforms(eqn.source_info.name_stack)
        if "jvp" in transforms or "transpose" in transforms:
            for sources in operands:
                self.forward_inputs |= sources & ~_GRADIENT
            self.differentiates |= "transpose" in transforms
            return [_GRADIENT] * len(results) if "transpose" in transforms else results
        bodies = [body for body in internals.jaxprs_in_params(eqn.params) if len(body.outvars) == len(results)]
        for body in bodies:
            results = [old | new for old, new in zip(results, self.through(body, operands), strict=True)]
        if not bodies:
            for slot, result in enumerate(eqn.outvars):
                for atom, sources in zip(eqn.invars, operands, strict=True):
                    keeps_shape = getattr(atom.aval, "shape", None) == getattr(result.aval, "shape", None)
                    results[slot] |= sources if keeps_shape else sources & _GRADIENT
        return results
