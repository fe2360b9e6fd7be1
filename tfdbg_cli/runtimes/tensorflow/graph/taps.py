"""Makes a copy of a function that also gives us the outputs of some of its ops."""

import itertools
import weakref
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress

import tensorflow as tf

from tfdbg_cli.runtimes.tensorflow import internals, kernels
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Instruction, InstructionKind
from tfdbg_cli.runtimes.tensorflow.internals import (
    EagerTensor,
    FunctionDef,
)
from tfdbg_cli.trace.values import Value

# Calls a function on this call's arguments, given the function's name and the number of its outputs.
Invoke = Callable[[bytes, int], list[EagerTensor] | None]

_numbers = itertools.count()


class TappedFunction:
    """A function with taps.

    An effect's outputs are put in a staging area, which works inside a loop and survives an error. The outputs of any
    other tapped op are added to the function's results. `figures` lists, by graph, the tensors that the health figures
    need. They are added to the results if they are the function's own, and staged if they are inside a body. `reads`
    has the dtypes of the variables to read once all else has run, by their places among the arguments.
    """

    def __init__(
        self,
        name: str,
        block: Block,
        tapped: Sequence[Instruction],
        figures: Mapping[tf.Graph, Sequence[tf.Tensor]],
        reads: Mapping[int, int],
    ) -> None:
        self._suffix = f"_tapped{next(_numbers)}_"
        self._areas = {
            instruction: f"tfdbg{self._suffix}{place}"
            for place, instruction in enumerate(tapped)
            if instruction.kind is InstructionKind.EFFECT
        }
        self._returned = [instruction for instruction in tapped if instruction not in self._areas]
        self._graph, self._figures = block.graph, figures
        self._figure_areas = {
            graph: f"tfdbg{self._suffix}figures{place}"
            for place, graph in enumerate(figures)
            if graph is not self._graph
        }
        self._added = sum(len(instruction.op.outputs) for instruction in self._returned)
        self._added += len(figures.get(self._graph, ()))
        self._reads = reads
        self._registered: list[str] = []
        self._original = name
        self._name = self._rewrite(name, block, self._returned)
        weakref.finalize(self, _unregister, self._registered).atexit = False

    def call(
        self, invoke: Invoke, count: int, taps: Taps, given: dict[tf.Graph, Sequence[Value]]
    ) -> tuple[list[EagerTensor], list[EagerTensor]]:
        """Call the copy, and fill `taps` and `given`. Returns the original's `count` results, and the `reads`."""
        end = count + self._added
        try:
            outputs = invoke(self._name.encode(), end + len(self._reads)) or []
        except tf.errors.OpError as error:
            internals.set_message(error, error.message.replace(self._name, self._original))
            raise
        finally:
            with suppress(tf.errors.OpError):  # the replay then says what it lacks
                for instruction, area in self._areas.items():
                    taps[instruction] = _drain(area, instruction.op.outputs)
                for graph, area in self._figure_areas.items():
                    if times := _drain(area, self._figures[graph]):
                        given[graph] = times[0]
        extra = map(kernels.to_value, outputs[count:end])
        for instruction in self._returned:
            taps[instruction] = [[next(extra) for _ in instruction.node.outputs]]
        given[self._graph] = list(extra)
        return list(outputs[:count]), list(outputs[end:])

    def _rewrite(self, name: str, block: Block, returned: Sequence[Instruction] = ()) -> str:
        definition = FunctionDef()
        definition.CopyFrom(internals.eager_context().get_function_def(name))
        by_name = {node.name: node for node in definition.node_def}
        for instruction in block.instructions:
            if instruction in self._areas:
                self._stage(definition, instruction)
            elif any(map(self._has_taps, instruction.bodies)):
                self._rewrite_bodies(by_name[instruction.op.name], instruction)
        figures = self._figures.get(block.graph, ())
        results = [tensor for instruction in returned for tensor in instruction.op.outputs]
        if block.graph is self._graph:
            results += figures
        elif figures:
            _add_stage(definition, "tfdbg_figures", figures, self._figure_areas[block.graph])
        for tensor in results:
            argument = f"tapped_{len(definition.ret)}"
            definition.signature.output_arg.add(name=argument, type=tensor.dtype.as_datatype_enum)
            definition.ret[argument] = _reference(definition, tensor)
        if block.graph is self._graph and self._reads:
            _add_last_read(definition, self._reads)
        definition.signature.name = f"{name}{self._suffix}{len(self._registered)}"
        internals.eager_context().add_function_def(definition)
        self._registered.append(definition.signature.name)
        return self._registered[-1]

    def _has_taps(self, block: Block) -> bool:
        return any(
            inner in self._areas or (inner.tappable and inner.op is not None and inner.op.graph in self._figure_areas)
            for inner in block.walk()
        )

    def _rewrite_bodies(self, node: tf.compat.v1.NodeDef, instruction: Instruction) -> None:
        if "branches" in node.attr:
            functions = list(node.attr["branches"].list.func)
        else:
            names = ("f", "then_branch", "else_branch", "cond", "body")
            functions = [node.attr[name].func for name in names if name in node.attr]
        for function, body in zip(functions, instruction.bodies, strict=True):
            function.name = self._rewrite(function.name, body)
        if "parallel_iterations" in node.attr:  # so that values are staged in the order of their iterations
            node.attr["parallel_iterations"].i = 1

    def _stage(self, definition: FunctionDef, instruction: Instruction) -> None:
        """The tap must run before anything that may fail on its values, so readers get them through an Identity.

        A control input on the reader itself would also hold back the ops of an inlined call that do not read those
        values. If the tapped op then raised, as an iterator does at its end, fewer ops would run than in the original.
        """
        name = f"{instruction.op.name}/tapped"
        readers = list(definition.node_def)
        for slot, tensor in enumerate(instruction.op.outputs):
            reference, gate = _reference(definition, tensor), f"{name}_{slot}"
            for reader in readers:
                if reference in reader.input:
                    reader.input[:] = [f"{gate}:output:0" if given == reference else given for given in reader.input]
            identity = definition.node_def.add(name=gate, op="Identity", input=[reference, f"^{name}"])
            identity.attr["T"].type = tensor.dtype.as_datatype_enum
        _add_stage(definition, name, instruction.op.outputs, self._areas[instruction])


def _add_stage(definition: FunctionDef, name: str, tensors: Sequence[tf.Tensor], area: str) -> None:
    definition.signature.is_stateful = True
    stage = definition.node_def.add(name=name, op="Stage", input=[_reference(definition, tensor) for tensor in tensors])
    stage.attr["dtypes"].list.type.extend(tensor.dtype.as_datatype_enum for tensor in tensors)
    stage.attr["shared_name"].s = area.encode()
    definition.signature.control_output.append(name)
    definition.control_ret[name] = name


def _add_last_read(definition: FunctionDef, reads: Mapping[int, int]) -> None:
    """Nothing of the original waits for this op, so it changes neither their order nor how they are rewritten."""
    handles = [definition.signature.input_arg[slot].name for slot in reads]
    last_ops = {*definition.control_ret.values(), *(name.partition(":")[0] for name in definition.ret.values())}
    waits = [f"^{node.name}" for node in definition.node_def if node.name in last_ops]
    read = definition.node_def.add(name="tfdbg_read", op=internals.READ_VARIABLES, input=[*handles, *waits])
    read.attr["N"].i = len(reads)
    read.attr["dtypes"].list.type.extend(reads.values())
    for place, dtype in enumerate(reads.values()):
        definition.signature.output_arg.add(name=f"read_{place}", type=dtype)
        definition.ret[f"read_{place}"] = f"tfdbg_read:values:{place}"


def _drain(area: str, tensors: Sequence[tf.Tensor]) -> list[Sequence[Value]]:
    attrs = ("dtypes", [tensor.dtype for tensor in tensors], "shared_name", area)
    times = int(kernels.compute("StageSize", attrs, 1, [])[0])
    return [kernels.compute("Unstage", attrs, len(tensors), []) for _ in range(times)]


def _reference(definition: FunctionDef, tensor: tf.Tensor) -> str:
    """The tensor's name in the definition of its function."""
    if tensor.op.type != "Placeholder":
        return _references(tensor.op)[int(tensor.value_index)]
    slot = next(slot for slot, given in enumerate(tensor.graph.inputs) if given is tensor)
    return str(definition.signature.input_arg[slot].name)


def _references(op: tf.Operation) -> list[str]:
    """The op's outputs as a FunctionDef names them: `op:argument:index`."""
    references = []
    for argument in op.op_def.output_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        references += [f"{op.name}:{argument.name}:{place}" for place in range(count)]
    return references


def _unregister(names: Sequence[str]) -> None:
    for name in names:
        internals.eager_context().remove_function(name)
