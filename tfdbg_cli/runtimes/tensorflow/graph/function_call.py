"""One call of a `tf.function`, made where its arguments and captures have become one flat list."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tensorflow import kernels, variables
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.program import Program, Step
from tfdbg_cli.runtimes.tensorflow.graph.reader import Reader, ends_of, is_compiled
from tfdbg_cli.runtimes.tensorflow.graph.taps import TappedFunction
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.values import Value

Invoke = Callable[[bytes, int], Any]  # calls a function, by name, on this call's arguments

_FEW_VARIABLES = 8
_UNINITIALISED = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)
_COMPILED = "This function is compiled with XLA, and is replayed without it: the replay may round differently."
_SEEDED = "this function has a seeded random op, and was traced before it was watched. Wrap it before its first call."


class FunctionPrograms:
    """What has been read and made of one traced function."""

    def __init__(self, ran_unseen: bool) -> None:
        self.ran_unseen = ran_unseen  # it may have been called while nothing watched it
        self.programs: dict[tuple[str, ...], Program] = {}
        self.tapped: dict[tuple[str, ...], TappedFunction] = {}
        self.readers: dict[tuple[str, ...], variables.BatchReader] = {}


class FunctionCall(TensorFlowCall[list[Any]]):
    def __init__(
        self,
        function: Any,
        known: FunctionPrograms,
        arguments: Sequence[Any],
        handles: Mapping[int, str],
        invoke: Invoke,
        prefix: str = "",
    ) -> None:
        """`handles` names the arguments that are variables, by position. `prefix` goes before every node's name."""
        super().__init__()
        self._function, self._known, self._invoke, self._prefix = function, known, invoke, prefix
        graph = function.graph
        taken = set(handles.values())
        self.names = [handles.get(slot) or prefix + each.name for slot, each in enumerate(graph.inputs)]
        self.names = [
            f"arg/{name}" if name in taken and slot not in handles else name for slot, name in enumerate(self.names)
        ]
        self.arguments = dict(zip(self.names, arguments, strict=True))
        self.variables = taken
        self._count = len(function.function_type.flat_outputs)
        self.output_names = [prefix + each.name for each in graph.outputs[: self._count]]
        self.label = name_of(function)
        self.fetches = self.output_names
        self.notices = [_COMPILED] if is_compiled(function) else []
        self._program: Program | None = None

    def feeds(self) -> Mapping[str, Value]:
        return {name: kernels.to_value(each) for name, each in self.arguments.items() if name not in self.variables}

    def load_program(self) -> Program:
        if self._program is None:
            key = self._prefix, *self.names
            if key not in self._known.programs:
                program = self._read(tappable=not is_compiled(self._function))
                if self._known.ran_unseen and any(map(_is_seeded, program.effects)):
                    program = self._read_without_taps()
                self._known.programs[key] = program
            self._program = self._known.programs[key]
        return self._program

    def _read(self, tappable: bool) -> Program:
        inputs = {each.name: name for each, name in zip(self._function.graph.inputs, self.names, strict=True)}
        reader = Reader(self.variables, taps_inside=True)
        return reader.read(*ends_of(self._function), inputs, self._prefix, tappable=tappable)

    def _read_without_taps(self) -> Program:
        """Taps need a copy of the function, in which a seeded op's stream would start again."""
        try:
            program = self._read(tappable=False)
        except Unsupported:
            raise Unsupported(_SEEDED) from None
        program.notices = [f"The replay draws other random numbers than the program got: {_SEEDED}"]
        return program

    def call(self, tapped: Sequence[Step], taps: Taps) -> list[Any]:
        key = tuple(step.lowered for step in tapped)
        if tapped and key not in self._known.tapped:
            with suppress(Exception):  # the call goes on without taps, and the replay says what it lacks
                self._known.tapped[key] = TappedFunction(self._function.name.decode(), self.program().block, tapped)
        if key not in self._known.tapped:
            return self._invoke(self._function.name, self._count) or []
        found: Taps = {}
        try:
            return self._known.tapped[key].call(self._invoke, self._count, found)
        finally:  # the copy may have been made for another Program of this function, with other names
            by_path = {step.lowered: times for step, times in found.items()}
            taps.update((step, by_path[step.lowered]) for step in tapped if step.lowered in by_path)

    def can_tap(self, tensor: Any) -> bool:
        return (
            bool(tensor.dtype != tf.resource and "Dataset" not in tensor.op.type) or tensor.op.type == "ReduceDataset"
        )

    def can_fetch_all(self, program: Program) -> bool:
        # A second copy of the function would start a seeded op's stream again.
        draws = any(step.node.kind is OpKind.RANDOM for step in program.effects)
        return not draws and super().can_fetch_all(program)

    def read_variables(self, names: Sequence[str]) -> dict[str, Value]:
        handles, key = [self.arguments[name] for name in names], tuple(names)
        if len(names) > _FEW_VARIABLES:
            with suppress(*_UNINITIALISED):
                if key not in self._known.readers:
                    self._known.readers[key] = variables.BatchReader([variables.dtype_of(each) for each in handles])
                return dict(zip(names, map(kernels.to_value, self._known.readers[key](handles)), strict=True))
        values = {}
        for name, handle in zip(names, handles, strict=True):
            with suppress(*_UNINITIALISED):
                values[name] = kernels.to_value(variables.read(handle, variables.dtype_of(handle)))
        return values

    def write_variable(self, name: str, value: Value) -> None:
        variables.assign(self.arguments[name], value)

    def unshare(self, names: Sequence[str]) -> None:
        for name in names:
            variables.unshare(self.arguments[name])

    def can_perform(self, step: Step) -> bool:
        op = step.op
        return (
            op.type != "Placeholder"
            and all(map(self.can_tap, op.outputs))
            and len(step.node.outputs) == len(op.outputs)
        )

    def perform(self, step: Step, values: Sequence[Value]) -> Sequence[Value]:
        return kernels.compute(step.node.op, kernels.flat(step.attributes), len(step.op.outputs), values)

    def values_of(self, result: list[Any]) -> Sequence[Value]:
        return [kernels.to_value(each) for each in result]

    def result_of(self, values: Sequence[Value]) -> list[Any]:
        sources = self.load_program().block.outputs
        return [
            self.arguments[source] if source in self.variables else kernels.to_native(value)
            for source, value in zip(sources, values, strict=True)
        ]


def _is_seeded(step: Step) -> bool:
    return step.node.kind is OpKind.RANDOM and bool(step.attributes.get("seed") or step.attributes.get("seed2"))


def name_of(function: Any) -> str:
    """`train_step`, from `__inference_train_step_123`."""
    name: str = function.name.decode().removeprefix("__inference_").removeprefix("__forward_").rpartition("_")[0]
    if name.startswith("__backward_"):
        return "gradient_tape/" + name.removeprefix("__backward_").rpartition("_")[0].strip("_<>")
    return name.strip("_<>") or "function"
