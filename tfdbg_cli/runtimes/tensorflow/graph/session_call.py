"""One `Session.run`."""

from collections.abc import Collection, Mapping, Sequence

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import internals, kernels, variables
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.program import Instruction, Program
from tfdbg_cli.runtimes.tensorflow.graph.reader import GraphReader
from tfdbg_cli.runtimes.tensorflow.internals import (
    Fetched,
    Session,
    SessionFeeds,
    creation_index,
)
from tfdbg_cli.trace.values import Value


class SessionCache:
    """What is kept of one session's graph between its runs."""

    def __init__(self) -> None:
        self.programs: dict[tuple[object, ...], Program] = {}
        self.readers: dict[str, tf.Tensor] = {}  # the tensor that gives the value of each variable


class SessionCall(TensorFlowCall[list[Fetched]]):
    """Made after the session has flattened the fetches and checked the feeds."""

    def __init__(
        self,
        session: Session,
        cache: SessionCache,
        targets: Sequence[tf.Operation],
        fetches: Sequence[tf.Tensor],
        feeds: SessionFeeds,
        options: Sequence[object],
    ) -> None:
        super().__init__()
        self._session, self._cache = session, cache
        self._targets, self._fetched, self._feeds, self._options = targets, list(fetches), feeds, options
        self._fed = {key.deref().name: _as_fed(key.deref(), value) for key, value in feeds.items()}
        self.output_names = [tensor.name for tensor in fetches]
        self._program: Program | None = None

    def feeds(self) -> Mapping[str, Value]:
        return self._fed

    def load_program(self) -> Program:
        if self._program is None:
            key = tuple(self.output_names), tuple(self._targets), tuple(self._fed)
            if key not in self._cache.programs:
                reader = GraphReader((), taps_inside=False)
                self._cache.programs[key] = reader.read(
                    self._fetched, self._targets, {name: name for name in self._fed}
                )
            self._program = self._cache.programs[key]
        return self._program

    def call(self, tapped: Sequence[Instruction], taps: Taps) -> list[Fetched]:
        extra = [tensor for instruction in tapped for tensor in instruction.op.outputs if self.can_tap(tensor)]
        fetched = internals.run_flat(self._session, self._targets, self._fetched + extra, self._feeds, self._options)
        values = iter(fetched[len(self._fetched) :])
        for instruction in tapped:
            # The program may have fetched the same array, and may write to it.
            shared = any(name in self.output_names for name in instruction.node.outputs)
            outputs = [
                kernels.as_array(next(values)) if self.can_tap(tensor) else kernels.opaque(tensor.dtype.name)
                for tensor in instruction.op.outputs
            ]
            taps[instruction] = [[value.copy() for value in outputs] if shared else outputs]
        return fetched[: len(self._fetched)]

    def read_variables(self, names: Sequence[str]) -> dict[str, Value]:
        if not names:
            return {}
        try:
            fetched = internals.run_flat(self._session, [], [self._reader(name) for name in names], {})
        except (tf.errors.OpError, Unsupported):
            if len(names) == 1:
                return {}
            return {name: value for candidate in names for name, value in self.read_variables([candidate]).items()}
        return {name: kernels.as_array(value) for name, value in zip(names, fetched, strict=True)}

    def write_variable(self, name: str, value: Value) -> None:
        assignment = self._user_of(name, variables.OVERWRITERS)
        internals.run_flat(self._session, [assignment], [], {assignment.inputs[1].ref(): value})

    def can_perform(self, instruction: Instruction) -> bool:
        op = instruction.op
        is_plain = all(self.can_tap(tensor) or not tensor.op.inputs for tensor in (*op.inputs, *op.outputs))
        return (
            instruction.tappable
            and is_plain
            and not instruction.control_inputs
            and len(instruction.node.outputs) == len(op.outputs)
        )

    def perform(self, instruction: Instruction, values: Sequence[Value]) -> Sequence[Value]:
        op = instruction.op
        feeds = {tensor.ref(): value for tensor, value in zip(op.inputs, values, strict=False) if self.can_tap(tensor)}
        return [kernels.as_array(tensor) for tensor in internals.run_flat(self._session, [op], op.outputs, feeds)]

    def values_of(self, result: list[Fetched]) -> Sequence[Value]:
        return [kernels.as_array(fetched) for fetched in result]

    def result_of(self, values: Sequence[Value]) -> list[Fetched]:
        return [value if value.shape else value[()] for value in values]

    def _reader(self, name: str) -> tf.Tensor:
        if name not in self._cache.readers:
            variable = self._session.graph.get_tensor_by_name(name)
            is_handle = variable.dtype == tf.resource
            self._cache.readers[name] = self._user_of(name, {"ReadVariableOp"}).outputs[0] if is_handle else variable
        return self._cache.readers[name]

    def _user_of(self, name: str, types: Collection[str]) -> tf.Operation:
        """Find an op of these types on the variable that runs nothing else. We never add ops to the program's graph."""
        users = self._session.graph.get_tensor_by_name(name).consumers()
        plain = [op for op in users if op.type in types and not op.control_inputs and op.graph.is_fetchable(op)]
        if not plain:
            raise Unsupported(f"The graph has no op that reads or sets {name} alone.")
        return min(plain, key=creation_index)


def _as_fed(tensor: tf.Tensor, value: Value) -> Value:
    """The value as TensorFlow receives it: strings become bytes."""
    return kernels.to_value(kernels.to_native(value)) if tensor.dtype == tf.string and value.size else value
