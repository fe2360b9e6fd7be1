"""Lays a jaxpr out as one list of operations, with the jitted functions that it calls inlined."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax.core import Atom, ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from tfdbg_cli.runtimes.jax import internals, stacks
from tfdbg_cli.runtimes.jax.arrays import Native, aval_of
from tfdbg_cli.trace.values import is_inexact

Slot = int  # the number of one variable; the function's inputs come first

# These pass a number on as it is, but for its dtype or the number of its copies.
COPIES = frozenset({"convert_element_type", "copy", "copy_p", "broadcast_in_dim"})


@dataclass(frozen=True, slots=True)
class Operation:
    eqn: JaxprEqn
    inputs: Sequence[Slot]
    outputs: Sequence[Slot]
    transforms: tuple[str, ...]  # `jvp` and `transpose`, outermost first
    site: stacks.Site
    path: tuple[int, ...]  # the equation's place, as a replay's Program gives it

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def is_backward(self) -> bool:
        """False for the backward pass inside a gradient penalty, which is a part of the loss."""
        return self.transforms[:1] == ("transpose",) or (self.name == "add_any" and not self.transforms)

    @property
    def is_forward(self) -> bool:
        return self.transforms[:1] == ("jvp",)


class Operations:
    """Unlike a replay's Program, this leaves `remat` and custom derivatives whole, so it compiles as the jaxpr does."""

    def __init__(self, closed: ClosedJaxpr) -> None:
        self.avals: list[ShapedArray] = []  # by slot
        self.constants: dict[Slot, Native] = {}
        self.in_order: list[Operation] = []
        self.inputs = [self._slot(var) for var in closed.jaxpr.invars]
        self.outputs = self._inline(closed, self.inputs, (), (), ())
        self.producers = {slot: operation for operation in self.in_order for slot in operation.outputs}
        self.readers: defaultdict[Slot, list[Operation]] = defaultdict(list)
        for operation in self.in_order:
            for slot in set(operation.inputs):
                self.readers[slot].append(operation)

    def shape(self, slot: Slot) -> tuple[int, ...]:
        return tuple(self.avals[slot].shape)

    def is_float(self, slot: Slot) -> bool:
        dtype = str(self.avals[slot].dtype)
        return is_inexact(dtype) and dtype != "float0"

    def is_float_scalar(self, slot: Slot) -> bool:
        return self.is_float(slot) and not self.shape(slot)

    def original(self, slot: Slot) -> Slot:
        """The variable that this one is a cast or a broadcast of."""
        while (producer := self.producers.get(slot)) and producer.name in COPIES:
            slot = producer.inputs[0]
        return slot

    def needed_for(self, slots: Iterable[Slot]) -> list[Operation]:
        """The operations that lead to these variables, in order."""
        wanted, needed = set(slots), []
        for operation in reversed(self.in_order):
            if not wanted.isdisjoint(operation.outputs):
                wanted.update(operation.inputs)
                needed.append(operation)
        return needed[::-1]

    def evaluate(self, inputs: Sequence[Native], wanted: Iterable[Slot]) -> dict[Slot, Native]:
        """Compute at least the wanted variables, from arrays or from tracers."""
        known = {**self.constants, **dict(zip(self.inputs, inputs, strict=True))}
        for operation in self.needed_for(wanted):
            results = internals.bind_equation(operation.eqn, [known[slot] for slot in operation.inputs])
            known.update(zip(operation.outputs, results, strict=True))
        return known

    def _slot(self, atom: Atom) -> Slot:
        self.avals.append(aval_of(atom))
        return len(self.avals) - 1

    def _constant(self, atom: Atom, value: Native) -> Slot:
        slot = self._slot(atom)
        self.constants[slot] = value
        return slot

    def _inline(
        self,
        closed: ClosedJaxpr,
        inputs: Sequence[Slot],
        outer: tuple[str, ...],
        caller: stacks.Site,
        path: tuple[int, ...],
    ) -> list[Slot]:
        jaxpr = closed.jaxpr
        slots = dict(zip(jaxpr.invars, inputs, strict=True))
        slots.update(zip(jaxpr.constvars, map(self._constant, jaxpr.constvars, closed.consts), strict=True))

        def read(atom: Atom) -> Slot:
            return self._constant(atom, atom.val) if isinstance(atom, Literal) else slots[atom]

        for index, eqn in enumerate(jaxpr.eqns):
            _, own = internals.scopes_and_transforms(eqn.source_info.name_stack)
            transforms = (*outer, *(name for name in own if name in ("jvp", "transpose")))
            site, operands = caller + stacks.site_of(eqn.source_info.traceback), list(map(read, eqn.invars))
            if eqn.primitive is internals.JIT_PRIMITIVE:
                results = self._inline(eqn.params["jaxpr"], operands, transforms, site, (*path, index, 0))
            else:
                results = list(map(self._slot, eqn.outvars))
                self.in_order.append(Operation(eqn, operands, results, transforms, site, (*path, index)))
            slots.update(zip(eqn.outvars, results, strict=True))
        return list(map(read, jaxpr.outvars))
