"""Repeats a forward pass, side by side with passes in which one tensor has another value."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import numpy as np

from tfdbg_cli.analysis.audit.probes.tape import ForwardPass, compute_of
from tfdbg_cli.core.errors import ValueMissing, describe_exception
from tfdbg_cli.trace.model import Compute, Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Mask, Value, dtype_name, is_inexact, widened

# A tensor's value in the unchanged pass, then in each changed one. One that no change has reached is the first itself.
Versions = Sequence[Value]
# Hears of each tensor that a change has reached, with its sources' versions. Returns the versions to go on with.
Visit = Callable[[Tensor, Versions, Sequence[Versions]], Versions]

# A smaller change than this share of a typical element may be rounding, as when a softmax subtracts another maximum.
_TOLERANCES = {"float64": 1e-8, "float32": 3e-5, "float16": 4e-3}
_COARSE_TOLERANCE = 1.5e-2
_SAMPLE = 2048


def moved(before: Value, after: Value) -> Mask:
    """The elements that differ by more than rounding."""
    if after is before or before.dtype == object:
        return np.zeros(before.shape, bool)
    mask = np.asarray(before != after)
    if is_inexact(dtype_name(before)) and mask.any():
        old, new = widened(before[mask]), widened(after[mask])
        sample = np.nan_to_num(np.abs(old[:: max(1, old.size // _SAMPLE)]), posinf=0)
        tolerance = _TOLERANCES.get(dtype_name(before), _COARSE_TOLERANCE)
        with np.errstate(all="ignore"):
            mask[mask] = np.abs(new - old) > tolerance * (np.abs(old) + np.median(sample))
    return mask


def real_value(forward: ForwardPass, tensor: Tensor) -> Value:
    return Replay(forward, tensor, ()).run([tensor])[tensor][0]


class Replay:
    """One replay, in which `changed` takes each of `values` in turn. Raises ValueMissing if it cannot be made.

    The integers that are computed from floats keep their unchanged values. They are choices, such as the expert for
    each token, and tokens that compete for an expert's room are not at fault.
    """

    def __init__(
        self, forward: ForwardPass, changed: Tensor, values: Sequence[Value], visit: Visit | None = None
    ) -> None:
        self.blocked_by: Execution | None = None  # an op that a change reached, and that could not be repeated
        self._forward, self._changed, self._changes, self._visit = forward, changed, values, visit
        self._reached = forward.downstream([changed]) if values else set()
        self._values: dict[Tensor, Versions] = {}

    def run(self, wanted: Sequence[Tensor]) -> Mapping[Tensor, Versions]:
        plan = self._plan(wanted)
        reads = Counter([*wanted, *(source for sources in plan.values() for source in sources)])
        for tensor, sources in plan.items():
            given = [self._versions(source) for source in sources]
            if sources and tensor not in self._values:
                self._compute(tensor, sources, given, plan)
            if tensor is self._changed and self._changes:
                self._values[tensor] = [self._versions(tensor)[0], *self._changes]
            versions = self._values.get(tensor)
            if self._visit and versions and any(version is not versions[0] for version in versions):
                self._values[tensor] = self._visit(tensor, versions, given)
            for source in sources:
                reads[source] -= 1
                if not reads[source]:
                    self._values.pop(source, None)
        return {tensor: self._versions(tensor) for tensor in wanted}

    def _plan(self, wanted: Sequence[Tensor]) -> dict[Tensor, Sequence[Tensor]]:
        """The tensors that are needed, in order, each with the sources to compute it from, or none to read it."""
        tape, needed, plan = self._forward.tape, set(wanted), {}
        for tensor, sources in reversed(self._forward.sources.items()):
            if tensor not in needed:
                continue
            is_reached = tensor in self._reached and tensor is not self._changed
            if tensor.producer and sources and not tensor.aliases and not tape.can_repeat(tensor.producer):
                if is_reached and is_inexact(tensor.dtype) and tensor.producer.node.kind is not OpKind.RANDOM:
                    self.blocked_by = tensor.producer
                sources = ()
            elif not is_reached and (tape.holds(tensor) or tensor.cached_value is not None):
                sources = ()
            plan[tensor] = sources
            needed.update(sources)
        return dict(reversed(plan.items()))

    def _versions(self, tensor: Tensor) -> Versions:
        """A stored value is read anew for each op, so that copies of the weights do not pile up."""
        return self._values.get(tensor) or [self._forward.tape.value(tensor)] * (1 + len(self._changes))

    def _compute(
        self, tensor: Tensor, sources: Sequence[Tensor], given: Sequence[Versions], plan: Mapping[Tensor, object]
    ) -> None:
        outputs, compute = self._maker(tensor, sources)
        try:
            passes = [compute([versions[0] for versions in given])]
        except Exception as error:
            raise ValueMissing(f"{tensor.name} could not be computed again: {describe_exception(error)}") from error
        for number in range(1, 1 + len(self._changes)):
            passes.append(passes[0])
            if any(versions[number] is not versions[0] for versions in given):
                with suppress(Exception):  # The changed value does not suit this op, so the change goes no further.
                    passes[number] = compute([versions[number] for versions in given])
        reads_floats = any(is_inexact(source.dtype) and source in self._reached for source in sources)
        for output, first, *others in zip(outputs, *passes, strict=False):
            if output in plan:
                is_choice = reads_floats and first.dtype.kind in "iub"
                others = [first if is_choice or other.shape != first.shape else other for other in others]
                self._values[output] = [first, *others]

    def _maker(self, tensor: Tensor, sources: Sequence[Tensor]) -> tuple[Sequence[Tensor], Compute]:
        if tensor.aliases:
            order = self._forward.order

            def assemble(values: Sequence[Value]) -> Sequence[Value]:
                pairs = sorted(zip(sources, values, strict=True), key=lambda pair: order[pair[0]])
                return [tensor.assemble(dict(pairs))]

            return [tensor], assemble
        assert tensor.producer
        compute = compute_of(tensor.producer)
        assert compute
        return tensor.producer.outputs, compute
