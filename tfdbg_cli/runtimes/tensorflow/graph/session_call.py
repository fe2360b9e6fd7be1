"""One `Session.run`."""

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import kernels, variables
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.program import Program, Step
from tfdbg_cli.runtimes.tensorflow.graph.reader import Reader
from tfdbg_cli.trace.values import Value


class SessionPrograms:
    """What has been read of one session's graph."""

    def __init__(self) -> None:
        self.programs: dict[tuple[Any, ...], Program] = {}
        self.readers: dict[str, Any] = {}


class SessionCall(TensorFlowCall[list[Any]]):
    """Made once the session has flattened the fetches and checked the feeds, with the arguments of its `_do_run`."""

    def __init__(
        self,
        session: Any,
        known: SessionPrograms,
        targets: Sequence[Any],
        fetches: Sequence[Any],
        feeds: Mapping[Any, Value],
        options: Sequence[Any],
    ) -> None:
        super().__init__()
        self._session, self._known = session, known
        self._targets, self._fetched, self._feeds, self._options = targets, list(fetches), feeds, options
        self._fed = {key.deref().name: _as_fed(key.deref(), value) for key, value in feeds.items()}
        self.output_names = [tensor.name for tensor in fetches]
        self._program: Program | None = None

    def feeds(self) -> Mapping[str, Value]:
        return self._fed

    def load_program(self) -> Program:
        if self._program is None:
            key = tuple(self.output_names), tuple(self._targets), tuple(self._fed)
            if key not in self._known.programs:
                reader = Reader((), taps_inside=False)
                self._known.programs[key] = reader.read(
                    self._fetched, self._targets, {name: name for name in self._fed}
                )
            self._program = self._known.programs[key]
        return self._program

    def call(self, tapped: Sequence[Step], taps: Taps) -> list[Any]:
        extra = [each for step in tapped for each in step.op.outputs if self.can_tap(each)]
        fetched = self._session._do_run(None, self._targets, self._fetched + extra, self._feeds, *self._options)
        values = iter(fetched[len(self._fetched) :])
        for step in tapped:
            # The program may have fetched the same array, and may write to it.
            shared = any(name in self.output_names for name in step.node.outputs)
            outputs = [
                kernels.as_array(next(values)) if self.can_tap(each) else kernels.opaque(each.dtype.name)
                for each in step.op.outputs
            ]
            taps[step] = [[value.copy() for value in outputs] if shared else outputs]
        return list(fetched[: len(self._fetched)])

    def read_variables(self, names: Sequence[str]) -> dict[str, Value]:
        if not names:
            return {}
        try:
            fetched = self._session._do_run(None, [], [self._reader(name) for name in names], {}, None, None)
        except (tf.errors.OpError, Unsupported):
            if len(names) == 1:
                return {}
            return {name: value for each in names for name, value in self.read_variables([each]).items()}
        return {name: kernels.as_array(value) for name, value in zip(names, fetched, strict=True)}

    def write_variable(self, name: str, value: Value) -> None:
        assignment = self._user_of(name, variables.OVERWRITERS)
        self._session._do_run(None, [assignment], [], {assignment.inputs[1].ref(): value}, None, None)

    def can_perform(self, step: Step) -> bool:
        op = step.op
        is_plain = all(self.can_tap(each) or not each.op.inputs for each in (*op.inputs, *op.outputs))
        return step.tappable and is_plain and not step.gates and len(step.node.outputs) == len(op.outputs)

    def perform(self, step: Step, values: Sequence[Value]) -> Sequence[Value]:
        op = step.op
        feeds = {each.ref(): value for each, value in zip(op.inputs, values, strict=False) if self.can_tap(each)}
        return [kernels.as_array(each) for each in self._session._do_run(None, [op], op.outputs, feeds, None, None)]

    def values_of(self, result: list[Any]) -> Sequence[Value]:
        return [kernels.as_array(each) for each in result]

    def result_of(self, values: Sequence[Value]) -> list[Any]:
        return [value if value.shape else value[()] for value in values]

    def _reader(self, name: str) -> Any:
        if name not in self._known.readers:
            variable = self._session.graph.get_tensor_by_name(name)
            is_handle = variable.dtype == tf.resource
            self._known.readers[name] = self._user_of(name, {"ReadVariableOp"}).outputs[0] if is_handle else variable
        return self._known.readers[name]

    def _user_of(self, name: str, types: Any) -> Any:
        """An op on a variable that runs nothing else. The graph is the program's, so we add no op of our own."""
        users = self._session.graph.get_tensor_by_name(name).consumers()
        plain = [op for op in users if op.type in types and not op.control_inputs and op.graph.is_fetchable(op)]
        if not plain:
            raise Unsupported(f"The graph has no op that reads or sets {name} alone.")
        return min(plain, key=lambda op: op._id)


def _as_fed(tensor: Any, value: Value) -> Value:
    """TensorFlow's strings are bytes, whatever the program gave."""
    return kernels.to_value(kernels.to_native(value)) if tensor.dtype == tf.string and value.size else value
