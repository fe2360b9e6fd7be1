"""Runs one node at a time, as a one-node model. Nodes with the same op, attributes and input types share a model."""

from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, TypeProto, ValueInfoProto, helper

from tfdbg_cli.runtimes.onnx.model.loading import bodies_of, domain_of
from tfdbg_cli.runtimes.onnx.replay.program import Instruction, Program
from tfdbg_cli.runtimes.onnx.replay.randomness import RandomStream, move_to_position
from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.values import Value, as_value, dtype_name

# Makes a one-node model callable, or raises. What it returns takes the values of the model's inputs, in order.
Loader = Callable[[ModelProto], Compute]

# Stands for the real node's name in a shared model, and so in the runtime's messages.
_SHARED_NAME = "tfdbg_node"
_FIRST_IR_VERSION_WITH_FUNCTIONS = 8
_MOST_KNOWN_SHAPES = 1024
_LITERAL_DTYPES = {"float": np.float32, "int": np.int64, "string": object}


class Kernels:
    """Gives each instruction a function that computes it, from the first of the loaders that accepts its node."""

    def __init__(self, program: Program, loaders: Sequence[Loader]) -> None:
        self._program = program
        self._loaders = loaders
        self._by_instruction: dict[Instruction, Compute] = {}
        self._shared: dict[Hashable, Compute] = {}
        self._new_shapes: dict[Hashable, dict[Hashable, tuple[int, ...]]] = {}
        random = [instruction for instruction in program.main.instructions if instruction.node.kind is OpKind.RANDOM]
        self._streams = {instruction: RandomStream(self._loaded_on_demand(instruction)) for instruction in random}

    def compute(self, instruction: Instruction, call_number: int) -> Compute:
        """The function takes the values of the node's inputs, and then those that its bodies capture."""
        if instruction in self._streams:
            return self._streams[instruction].in_call(call_number)
        if instruction not in self._by_instruction:
            self._by_instruction[instruction] = self._built_in(instruction) or self._loaded_on_demand(instruction)
        return self._by_instruction[instruction]

    def _model_of(self, instruction: Instruction, inputs: Sequence[Value], *, with_shapes: bool = False) -> ModelProto:
        """A model of one node, whose inputs have these values' types."""
        node = self._anonymous(instruction)
        names = [*filter(None, node.input), *instruction.captured]
        infos = [
            helper.make_value_info(name, self._type_of(instruction, position, inputs, with_shapes))
            for position, name in enumerate(names)
        ]
        graph = helper.make_graph([node], "node", infos, [ValueInfoProto(name=name) for name in node.output if name])
        model = self.model_around(instruction, graph)
        if instruction.node.kind is OpKind.RANDOM:
            move_to_position(model, instruction.position)
        return model

    def model_around(self, instruction: Instruction, graph: GraphProto) -> ModelProto:
        """A model of this graph, with the operator sets and functions that an instruction needs."""
        whole = self._program.model.proto
        nested = bool(bodies_of(instruction.proto) or instruction.bodies)
        domains = list(instruction.opsets) if nested else list(dict.fromkeys(["", domain_of(instruction.proto)]))
        return helper.make_model(
            graph,
            ir_version=max(whole.ir_version, _FIRST_IR_VERSION_WITH_FUNCTIONS),
            opset_imports=[
                helper.make_opsetid(domain, instruction.opsets[domain])
                for domain in domains
                if domain in instruction.opsets
            ],
            functions=whole.functions if nested else [],
        )

    def _built_in(self, instruction: Instruction) -> Compute | None:
        """For ops that only pass a value on, and so need no runtime. An optional is held as its content, or None."""
        if domain_of(instruction.proto):
            return None
        match instruction.node.op:
            case "Constant":
                constant = [self._constant(instruction.proto)]
                return lambda inputs: constant
            case "Identity" | "Optional":
                return lambda inputs: inputs or [as_value(None)]
            case "OptionalHasElement":
                return lambda inputs: [np.array(bool(inputs) and dtype_name(inputs[0]) != "none")]
            case "OptionalGetElement":
                return _optional_content
            case "Flatten" | "Reshape" | "Squeeze" | "Unsqueeze":
                return _as_view(
                    self._loaded_on_demand(instruction), self._new_shapes.setdefault(_signature_of(instruction), {})
                )
        return None

    def _constant(self, node: NodeProto) -> Value:
        attribute = node.attribute[0]
        if attribute.name in ("value", "sparse_value"):
            return self._program.model.read(helper.get_attribute_value(attribute))
        kind = attribute.name.removeprefix("value_").removesuffix("s")
        value = np.array(helper.get_attribute_value(attribute), _LITERAL_DTYPES[kind])
        return np.vectorize(bytes.decode, otypes=[object])(value) if kind == "string" else value

    def _loaded_on_demand(self, instruction: Instruction) -> Compute:
        by_types: dict[Hashable, Compute] = {}

        def compute(inputs: Sequence[Value]) -> Sequence[Value]:
            types = tuple([value.dtype if value.dtype.kind != "O" else _contents(value) for value in inputs])
            try:
                if types not in by_types:
                    by_types[types] = self._kernel(instruction, inputs, types)
                return by_types[types](inputs)
            except Exception as error:
                # Some ops expand to others in a way that depends on their inputs' shapes.
                for fallback in chain(
                    [self._per_shape(instruction)],
                    () if types in by_types else self._from_other_loaders(instruction, inputs),
                ):
                    with suppress(Exception):
                        outputs = fallback(inputs)
                        by_types[types] = fallback
                        return outputs
                error.args = tuple(_renamed(argument, instruction.node.name) for argument in error.args)
                raise

        return compute

    def _kernel(self, instruction: Instruction, inputs: Sequence[Value], types: Hashable) -> Compute:
        if instruction.node.kind is OpKind.RANDOM:  # a generator's state belongs to one node
            return self._load(instruction, inputs)
        key = _signature_of(instruction), types
        if key not in self._shared:
            self._shared[key] = self._load(instruction, inputs)
        return self._shared[key]

    def _load(self, instruction: Instruction, inputs: Sequence[Value], *, with_shapes: bool = False) -> Compute:
        return self._loaders[0](self._model_of(instruction, inputs, with_shapes=with_shapes))

    def _from_other_loaders(self, instruction: Instruction, inputs: Sequence[Value]) -> Iterator[Compute]:
        for loader in self._loaders[1:]:
            with suppress(Exception):
                yield loader(self._model_of(instruction, inputs))

    def _per_shape(self, instruction: Instruction) -> Compute:
        by_shapes: dict[Hashable, Compute] = {}

        def compute(inputs: Sequence[Value]) -> Sequence[Value]:
            shapes = tuple(value.shape for value in inputs)
            if shapes not in by_shapes:
                by_shapes[shapes] = self._load(instruction, inputs, with_shapes=True)
            return by_shapes[shapes](inputs)

        return compute

    def _anonymous(self, instruction: Instruction) -> NodeProto:
        node = self._program.model.self_contained(instruction.proto)
        node.name, node.domain = _SHARED_NAME, domain_of(node)
        node.input[:] = [name and f"tfdbg_input_{position}" for position, name in enumerate(node.input)]
        node.output[:] = [name and f"tfdbg_output_{position}" for position, name in enumerate(node.output)]
        del node.metadata_props[:]
        return node

    def _type_of(self, instruction: Instruction, position: int, inputs: Sequence[Value], with_shape: bool) -> TypeProto:
        value = inputs[position]
        if value.dtype != object:
            return helper.make_tensor_type_proto(element_type(value), value.shape if with_shape else None)
        item = value.flat[0] if value.size else ""
        if isinstance(item, np.ndarray):
            return helper.make_sequence_type_proto(helper.make_tensor_type_proto(element_type(item), None))
        if not isinstance(item, str | bytes):
            return self._declared_types()[instruction.reads()[position]]
        if value.shape == (0,) and position == 0 and (instruction.node.op.startswith("Sequence") or instruction.bodies):
            # An empty sequence has no type of its own: it takes that of what is put in it.
            content = element_type(inputs[1]) if instruction.node.op == "SequenceInsert" else TensorProto.FLOAT
            return helper.make_sequence_type_proto(helper.make_tensor_type_proto(content, None))
        return helper.make_tensor_type_proto(TensorProto.STRING, value.shape if with_shape else None)

    def _declared_types(self) -> Mapping[str, TypeProto]:
        graph = self._program.model.proto.graph
        return {info.name: info.type for info in (*graph.value_info, *graph.input)}


def element_type(value: Value) -> int:
    return TensorProto.STRING if value.dtype.kind in "OUST" else int(helper.np_dtype_to_tensor_dtype(value.dtype))


def _signature_of(instruction: Instruction) -> Hashable:
    """Equal for nodes that compute the same function of their inputs."""
    proto = instruction.proto
    return (
        (proto.op_type, proto.domain, instruction.opsets.get(domain_of(proto))),
        (tuple(map(bool, proto.input)), tuple(map(bool, proto.output))),
        tuple(attribute.SerializeToString() for attribute in proto.attribute),
    )


def _as_view(kernel: Compute, new_shapes: dict[Hashable, tuple[int, ...]]) -> Compute:
    """Reshape without copying. The kernel, which does copy, runs only to learn the shape for new arguments."""

    def compute(inputs: Sequence[Value]) -> Sequence[Value]:
        data, *settings = inputs
        key = data.shape, data.dtype, *((setting.shape, setting.dtype, setting.tobytes()) for setting in settings)
        if (shape := new_shapes.get(key)) is None:
            if len(new_shapes) > _MOST_KNOWN_SHAPES:
                new_shapes.clear()
            shape = new_shapes[key] = kernel(inputs)[0].shape
        return [data.reshape(shape)]

    return compute


def _contents(value: Value) -> Hashable:
    item = value.flat[0] if value.size else None
    return type(item).__name__, getattr(item, "dtype", None), value.shape == (0,)


def _optional_content(inputs: Sequence[Value]) -> Sequence[Value]:
    if dtype_name(inputs[0]) == "none":
        raise ValueError("The optional holds nothing.")
    return inputs


def _renamed(argument: object, name: str) -> object:
    return argument.replace(_SHARED_NAME, name) if isinstance(argument, str) else argument
