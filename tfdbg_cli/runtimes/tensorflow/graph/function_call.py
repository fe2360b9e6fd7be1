"""One call of a `tf.function`, intercepted after TensorFlow has flattened its arguments and captures into one list."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from weakref import ref

import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.numpy_health import wants_figures
from tfdbg_cli.runtimes.tensorflow import internals, kernels, nodes, variables
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.compiler import XlaCompiler, calls_compiled_code
from tfdbg_cli.runtimes.tensorflow.graph.program import Instruction, Program
from tfdbg_cli.runtimes.tensorflow.graph.reader import GraphReader, ends_of
from tfdbg_cli.runtimes.tensorflow.graph.taps import Invoke, TappedFunction
from tfdbg_cli.runtimes.tensorflow.health.figures import Figures, keras_batch_loss
from tfdbg_cli.runtimes.tensorflow.health.marks import loss_ops
from tfdbg_cli.runtimes.tensorflow.health.staged import Staged
from tfdbg_cli.runtimes.tensorflow.internals import (
    AtomicFunction,
    EagerTensor,
    Handle,
)
from tfdbg_cli.runtimes.tensorflow.snapshots import BatchReader, Snapshot
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import RunKind
from tfdbg_cli.trace.values import Value, all_finite

_FEW_VARIABLES = 8  # up to this many are read one by one
_UNINITIALISED = (tf.errors.FailedPreconditionError, tf.errors.NotFoundError)
_COMPILED = "This function is compiled with XLA, and is replayed without it: the replay may round differently."
_SEEDED = "this function has a seeded random op, and was traced before it was watched. Wrap it before its first call."


class Signature:
    """The names of a function's inputs and outputs, for the variables that it is called with."""

    def __init__(
        self, function: AtomicFunction, arguments: Sequence[EagerTensor], name_of: Callable[[Handle], str], prefix: str
    ) -> None:
        """`prefix` goes before every node's name."""
        self._resources = {slot: ref(native) for slot, native in enumerate(arguments) if native.dtype is tf.resource}
        handles = {
            slot: name_of(arguments[slot])
            for slot in self._resources
            if internals.variable_name(arguments[slot]) is not None
        }
        self.prefix, self.variables = prefix, set(handles.values())
        names = [handles.get(slot) or prefix + tensor.name for slot, tensor in enumerate(function.graph.inputs)]
        self.inputs = [
            f"arg/{name}" if name in self.variables and slot not in handles else name for slot, name in enumerate(names)
        ]
        self.key = prefix, *self.inputs
        count = len(function.function_type.flat_outputs)
        self.outputs = [prefix + tensor.name for tensor in function.graph.outputs[:count]]
        self.label = internals.function_label(function)
        self.notices = [_COMPILED] if internals.is_compiled(function) else []

    def fits(self, arguments: Sequence[EagerTensor], prefix: str) -> bool:
        return prefix == self.prefix and all(known() is arguments[slot] for slot, known in self._resources.items())


class FunctionCache:
    """What is kept of one traced function between its calls."""

    def __init__(self, ran_unwatched: bool) -> None:
        self.ran_unwatched = ran_unwatched  # it may have been called while nothing watched it
        self.signature: Signature | None = None  # of the latest call
        self.programs: dict[tuple[str, ...], Program] = {}
        self.tapped: dict[tuple[str, ...], TappedFunction] = {}
        # Chosen at the first call. Another choice would need another copy, with seeded random streams of its own.
        self.staged: Staged | None = None
        self.has_been_called = False
        self.readers: dict[tuple[str, ...], BatchReader] = {}


class FunctionCall(TensorFlowCall[list[EagerTensor]]):
    has_lasting_feeds = True

    def __init__(
        self,
        function: AtomicFunction,
        cache: FunctionCache,
        arguments: Sequence[EagerTensor],
        signature: Signature,
        invoke: Invoke,
        attachment: Attachment,
        figures: Figures,
    ) -> None:
        super().__init__()
        self._function, self._cache, self._invoke, self._signature = function, cache, invoke, signature
        self._prefix, self.names, self.variables = signature.prefix, signature.inputs, signature.variables
        self.arguments = dict(zip(self.names, arguments, strict=True))
        self._count = len(signature.outputs)
        self.fetches = self.output_names = signature.outputs
        self.label, self.notices = signature.label, signature.notices
        self._program: Program | None = None
        self._attachment, self._figures = attachment, figures
        self._given: dict[tf.Graph, Sequence[Value]] = {}
        self._weights: dict[str, Value] = {}  # as they were before the call, on a step that is sampled

    def feeds(self) -> Mapping[str, Value]:
        return {name: kernels.to_value(native) for name, native in self.arguments.items() if name not in self.variables}

    def load_program(self) -> Program:
        if self._program is None:
            key = self._signature.key
            if key not in self._cache.programs:
                program = self._read(tappable=not internals.is_compiled(self._function))
                if self._cache.ran_unwatched and any(map(_is_seeded, program.effects)):
                    program = self._read_without_taps()
                self._cache.programs[key] = program
            self._program = self._cache.programs[key]
        return self._program

    def _read(self, tappable: bool) -> Program:
        inputs = {tensor.name: name for tensor, name in zip(self._function.graph.inputs, self.names, strict=True)}
        reader = GraphReader(self.variables, taps_inside=True)
        outputs, targets = ends_of(self._function)
        if self._attachment.auditing:
            targets = [*targets, *nodes.dropped_ops(self._function.graph), *loss_ops(self._function.graph)]
        return reader.read(outputs, targets, inputs, self._prefix, tappable=tappable)

    def _read_without_taps(self) -> Program:
        """Read a function that may already have drawn seeded random numbers.

        Taps need a copy of the function, and in the copy those random streams would start again.
        """
        try:
            program = self._read(tappable=False)
        except Unsupported:
            raise Unsupported(_SEEDED) from None
        program.notices = [f"The replay draws other random numbers than the program got: {_SEEDED}"]
        return program

    def call(self, tapped: Sequence[Instruction], taps: Taps) -> list[EagerTensor]:
        key, staged = tuple(instruction.lowered for instruction in tapped), self._staged()
        figures = staged.tensors if staged else {}
        if staged:
            with suppress(*_UNINITIALISED):
                self._weights = self._figures.weights_before(staged)
        if (tapped or figures) and key not in self._cache.tapped:
            with suppress(Exception):  # the call goes on without taps, and the replay says what it lacks
                name, reads = self._function.name.decode(), self._last_reads() if figures else {}
                self._cache.tapped[key] = TappedFunction(name, self.program().block, tapped, figures, reads)
        if key not in self._cache.tapped:
            return self._invoke(self._function.name, self._count) or []
        found: Taps = {}
        try:
            results, written = self._cache.tapped[key].call(self._invoke, self._count, found, self._given)
            if written:
                self._reader_of(self.program().written).keep(written)
            return results
        finally:  # the copy may have been made for another Program of this function, with other names
            by_path = {instruction.lowered: times for instruction, times in found.items()}
            taps.update(
                (instruction, by_path[instruction.lowered]) for instruction in tapped if instruction.lowered in by_path
            )

    def _last_reads(self) -> dict[int, int]:
        """A small step reads its variables itself, since an op of our own would add a tenth to its time."""
        written = self.program().written
        reader = self._cache.readers.get(tuple(written))
        if not (reader and reader.are_small):
            return {}
        return {self.names.index(name): dtype for name, dtype in zip(written, reader.dtypes, strict=True)}

    def _staged(self) -> Staged | None:
        cache = self._cache
        if self.wants_figures() and not cache.has_been_called:
            with suppress(Exception):  # the call must still be made, and goes without figures
                cache.staged = Staged(self.program().block, self.arguments)
        cache.has_been_called = True
        return cache.staged

    def wants_figures(self) -> bool:
        return wants_figures(self._attachment, self.plan)

    def health(self, result: list[EagerTensor]) -> StepHealth | None:
        staged, role = self._cache.staged, self._program and self._program.role
        if not (staged and role):
            return None
        health = self._figures.of_function(staged, self._given, self._weights, self.position[1])
        self._given, self._weights = {}, {}
        if role.updates and (staged.gradients or self.position[0] is RunKind.TRAINING):
            self._figures.updated()
        is_lacking = health is None or health.loss is None
        if is_lacking and (loss := keras_batch_loss(self._before or {}, self._after)) is not None:
            health = health or StepHealth()
            health.loss = loss
        return health

    def compiler(self) -> XlaCompiler | None:
        program = self.program()
        return XlaCompiler(program) if internals.is_compiled(self._function) or calls_compiled_code(program) else None

    def can_tap(self, tensor: tf.Tensor) -> bool:
        return (
            bool(tensor.dtype != tf.resource and "Dataset" not in tensor.op.type) or tensor.op.type == "ReduceDataset"
        )

    def can_fetch_all(self, program: Program) -> bool:
        # A second copy of the function would start a seeded op's stream again.
        draws = any(instruction.node.kind is OpKind.RANDOM for instruction in program.effects)
        return not draws and super().can_fetch_all(program)

    def is_finite(self, result: list[EagerTensor]) -> bool:
        if len(self._written) > _FEW_VARIABLES and all(map(all_finite, self.values_of(result))):
            handles = [self.arguments[name] for name in self._written]
            with suppress(tf.errors.OpError):
                if self._reader_of(self._written).are_surely_finite(handles):
                    return True
        return super().is_finite(result)

    def _reader_of(self, names: Sequence[str]) -> BatchReader:
        key = tuple(names)
        if key not in self._cache.readers:
            dtypes = [internals.variable_dtype(self.arguments[name]) for name in names]
            self._cache.readers[key] = BatchReader(dtypes)
        return self._cache.readers[key]

    def read_variables(self, names: Sequence[str]) -> Mapping[str, Value]:
        handles = [self.arguments[name] for name in names]
        if len(names) > _FEW_VARIABLES:
            with suppress(*_UNINITIALISED):
                return Snapshot(names, self._reader_of(names)(handles))
        values = {}
        for name, handle in zip(names, handles, strict=True):
            with suppress(*_UNINITIALISED):
                values[name] = kernels.to_value(variables.read(handle, internals.variable_dtype(handle)))
        return values

    def write_variable(self, name: str, value: Value) -> None:
        variables.assign(self.arguments[name], value)

    def unshare(self, names: Sequence[str]) -> None:
        for name in names:
            variables.unshare(self.arguments[name])

    def can_perform(self, instruction: Instruction) -> bool:
        op = instruction.op
        return (
            op.type != "Placeholder"
            and all(map(self.can_tap, op.outputs))
            and len(instruction.node.outputs) == len(op.outputs)
        )

    def perform(self, instruction: Instruction, values: Sequence[Value]) -> Sequence[Value]:
        return kernels.compute(
            instruction.node.op, kernels.flat(instruction.attributes), len(instruction.op.outputs), values
        )

    def values_of(self, result: list[EagerTensor]) -> Sequence[Value]:
        return [kernels.to_value(native) for native in result]

    def result_of(self, values: Sequence[Value]) -> list[EagerTensor]:
        sources = self.load_program().block.outputs
        return [
            self.arguments[source] if source in self.variables else kernels.to_native(value)
            for source, value in zip(sources, values, strict=True)
        ]


def _is_seeded(instruction: Instruction) -> bool:
    return instruction.node.kind is OpKind.RANDOM and bool(
        instruction.attributes.get("seed") or instruction.attributes.get("seed2")
    )
