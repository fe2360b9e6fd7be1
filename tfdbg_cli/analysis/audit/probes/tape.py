"""Keeps the values that a replay of a run's forward pass cannot compute, and puts that pass in order."""

from collections.abc import Sequence

import numpy as np

from tfdbg_cli.core.errors import ValueMissing
from tfdbg_cli.trace.model import Compute, Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value, dense_bytes, is_inexact

_LARGEST_SOURCE = 8 << 20  # bytes; of a larger tensor, such as a data set, only the rows that are taken are kept
_SMALL_MODEL = 32 << 20  # bytes
_MOST_BYTES = 1 << 30
_STORED_ROLES = (Role.FEED, Role.WEIGHT, Role.CONSTANT)


def compute_of(execution: Execution) -> Compute | None:
    """What repeats the op on other inputs. None if its outputs do not follow from its inputs, or if nothing can."""
    inputs, outputs = execution.inputs, execution.outputs
    if not inputs:
        return None
    if execution.node.kind is OpKind.RESHAPE and len(outputs) == 1:
        made, source = outputs[0], inputs[0]
        if made.dtype == source.dtype and dense_bytes(made.dtype, made.shape) == dense_bytes(made.dtype, source.shape):
            return lambda values: [values[0].reshape(made.shape)]  # this spares the copies that a runtime makes
    return execution.rerun or execution.stand_in


class Tape:
    """The forward pass of one run. `add` is called for each op, while that op's values can be read."""

    def __init__(self, run_can_replay: bool) -> None:
        self.executions: list[Execution] = []
        self.reads_live_weights = False  # if so it must be replayed before the update, which overwrites them
        self._run_can_replay = run_can_replay  # then the run itself can give any value, and nothing is kept here
        self._kept: dict[Tensor, Value] = {}
        self._bytes = 0
        self._known: set[Tensor] = set()  # a replay can compute these, or read them
        self._cut: set[Execution] = set()  # the values of their inputs were not to be had

    def add(self, execution: Execution) -> None:
        if execution.node.phase is not Phase.FORWARD or execution.error or not execution.outputs:
            return
        self.executions.append(execution)
        if self._run_can_replay:
            return
        only_moves = execution.node.kind in MOVING_KINDS
        is_known = [self._read(tensor, only_moves) for tensor in execution.inputs]
        if not all(is_known):
            self._cut.add(execution)
        is_repeatable = all(is_known) and compute_of(execution) is not None
        for tensor in execution.outputs:
            if is_repeatable or execution.node.kind is OpKind.UNINITIALISED or self._keep(tensor):
                self._known.add(tensor)

    def _read(self, tensor: Tensor, only_moves: bool) -> bool:
        """Make sure that a replay will have an op's input, and return whether it will."""
        if tensor in self._known:
            return True
        size = dense_bytes(tensor.dtype, tensor.shape)
        if tensor.role is Role.WEIGHT and tensor.load and not tensor.is_lent and tensor.cached_value is None:
            self.reads_live_weights = is_known = True
            if self._bytes + size <= _SMALL_MODEL:  # a script that only predicts may free it before its run ends
                self._keep(tensor)
        elif sources_of(tensor) and tensor.aliases and all(source in self._known for source in tensor.sources()):
            is_known = True
        elif only_moves and size > _LARGEST_SOURCE and not (tensor.is_lent and is_inexact(tensor.dtype)):
            is_known = False
        else:
            is_known = self._keep(tensor)
        if is_known:
            self._known.add(tensor)
        return is_known

    def _keep(self, tensor: Tensor) -> bool:
        if tensor not in self._kept and self._bytes < _MOST_BYTES and (value := tensor.value_or_none()) is not None:
            self._kept[tensor] = value
            self._bytes += value.nbytes
        return tensor in self._kept

    def knows(self, tensor: Tensor) -> bool:
        return tensor in self._known

    def holds(self, tensor: Tensor) -> bool:
        return tensor in self._kept

    def value(self, tensor: Tensor) -> Value:
        """The value that the program had. Raises ValueMissing."""
        if tensor in self._kept:
            return self._kept[tensor]
        if tensor.producer and tensor.producer.node.kind is OpKind.UNINITIALISED:
            return zeros_like(tensor)
        try:
            return tensor.value()
        except ValueMissing:
            raise ValueMissing(f"the value of {tensor.name} was not kept") from None

    def is_cut(self, execution: Execution) -> bool:
        return execution in self._cut

    def can_repeat(self, execution: Execution) -> bool:
        return not self.is_cut(execution) and compute_of(execution) is not None


def zeros_like(tensor: Tensor) -> Value:
    import ml_dtypes  # slow to load, and seldom needed

    return np.zeros(tensor.shape, getattr(ml_dtypes, tensor.dtype, tensor.dtype))


def sources_of(tensor: Tensor) -> Sequence[Tensor]:
    """What it was made from. A feed or a weight has none, even if the trace links it to an earlier tensor."""
    if tensor.producer is None and tensor.role in _STORED_ROLES:
        return ()
    return tensor.sources()


class ForwardPass:
    """The tensors of a tape, each after those that it was made from."""

    def __init__(self, tape: Tape) -> None:
        self.tape = tape
        self.sources: dict[Tensor, Sequence[Tensor]] = {}  # in running order
        in_model = False
        for execution in tape.executions:
            in_model = in_model or any(source.role is Role.WEIGHT for source in execution.inputs)
            if execution.node.phase is Phase.FORWARD:  # a runtime may have corrected it since
                # The making of a batch is followed back only as far as its values were to be had.
                is_start = tape.is_cut(execution) and not in_model
                for tensor in execution.outputs:
                    sources = () if is_start else tensor.sources()
                    for source in sources:
                        self._enter(source)
                    self.sources[tensor] = sources
        self.order = {tensor: position for position, tensor in enumerate(self.sources)}

    def _enter(self, tensor: Tensor) -> None:
        """Add a tensor that no forward op has made: a stored one, or one that took its elements from others."""
        pending = [tensor]
        while pending:
            last = pending[-1]
            sources = sources_of(last) if last.aliases else ()
            if last.role is Role.FEED and len(last.aliases) == 1 and last.aliases[0].exact:
                # The program made it just before it called the model, and may have scrambled it on the way.
                sources = [source for source in last.sources() if source in self.sources and self.tape.knows(source)]
            if last not in self.sources and (new := [source for source in sources if source not in self.sources]):
                pending += new
            else:
                self.sources.setdefault(pending.pop(), sources)

    def upstream(self, tensors: Sequence[Tensor]) -> set[Tensor]:
        """These tensors, and all that they were made from."""
        found = set(tensors)
        for tensor in reversed(self.sources):
            if tensor in found:
                found.update(self.sources[tensor])
        return found

    def downstream(self, tensors: Sequence[Tensor]) -> set[Tensor]:
        """These tensors, and all that was made from them."""
        found = set(tensors)
        for tensor, sources in self.sources.items():
            if not found.isdisjoint(sources):
                found.add(tensor)
        return found
