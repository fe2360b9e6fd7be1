"""A copy of a function that also gives out the values of some of its ops."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import tensorflow as tf
from tensorflow.core.framework import function_pb2
from tensorflow.python.eager import context

from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.graph.call import Taps
from tfdbg_cli.runtimes.tensorflow.graph.program import Block, Kind, Step

_numbers = itertools.count()


class TappedFunction:
    """An effect's outputs go to a staging area, which works in a loop and survives an error. Others are returned."""

    def __init__(self, name: str, block: Block, tapped: Sequence[Step]) -> None:
        self._suffix = f"_tapped{next(_numbers)}_"
        self._areas = {
            step: f"tfdbg{self._suffix}{place}" for place, step in enumerate(tapped) if step.kind is Kind.EFFECT
        }
        self._returned = [step for step in tapped if step not in self._areas]
        self._registered: list[str] = []
        self._original = name
        self._name = self._rewrite(name, block, self._returned)
        weakref.finalize(self, _unregister, self._registered).atexit = False

    def call(self, invoke: Callable[[bytes, int], Any], count: int, taps: Taps) -> list[Any]:
        """`invoke` calls a function by name, given the number of its outputs."""
        try:
            outputs = invoke(self._name.encode(), count + sum(len(step.op.outputs) for step in self._returned)) or []
        except tf.errors.OpError as error:
            error._message = error.message.replace(self._name, self._original)
            raise
        finally:
            with suppress(tf.errors.OpError):  # the replay then says what it lacks
                taps.update((step, self._drain(step)) for step in self._areas)
        extra = map(kernels.to_value, outputs[count:])
        for step in self._returned:
            taps[step] = [[next(extra) for _ in step.node.outputs]]
        return list(outputs[:count])

    def _drain(self, step: Step) -> list[Sequence[Any]]:
        dtypes = [each.dtype for each in step.op.outputs]
        attrs = ("dtypes", dtypes, "shared_name", self._areas[step])
        times = int(kernels.compute("StageSize", attrs, 1, [])[0])
        return [kernels.compute("Unstage", attrs, len(dtypes), []) for _ in range(times)]

    def _rewrite(self, name: str, block: Block, returned: Sequence[Step] = ()) -> str:
        definition = function_pb2.FunctionDef()
        definition.CopyFrom(context.context().get_function_def(name))
        by_name = {node.name: node for node in definition.node_def}
        for step in block.steps:
            if step in self._areas:
                self._stage(definition, step)
            elif any(inner in self._areas for body in step.bodies for inner in body.walk()):
                self._rewrite_bodies(by_name[step.op.name], step)
        for step in returned:
            for reference, tensor in zip(_references(step.op), step.op.outputs, strict=True):
                argument = f"tapped_{len(definition.ret)}"
                definition.signature.output_arg.add(name=argument, type=tensor.dtype.as_datatype_enum)
                definition.ret[argument] = reference
        definition.signature.name = f"{name}{self._suffix}{len(self._registered)}"
        context.context().add_function_def(definition)
        self._registered.append(definition.signature.name)
        return self._registered[-1]

    def _rewrite_bodies(self, node: Any, step: Step) -> None:
        if "branches" in node.attr:
            functions = list(node.attr["branches"].list.func)
        else:
            names = ("f", "then_branch", "else_branch", "cond", "body")
            functions = [node.attr[name].func for name in names if name in node.attr]
        for function, body in zip(functions, step.bodies, strict=True):
            function.name = self._rewrite(function.name, body)
        if "parallel_iterations" in node.attr:  # so that values are staged in the order of their iterations
            node.attr["parallel_iterations"].i = 1

    def _stage(self, definition: Any, step: Step) -> None:
        name = f"{step.op.name}/tapped"
        if step.op.type == "Placeholder":
            slot = next(slot for slot, each in enumerate(step.op.graph.inputs) if each.op is step.op)
            references = [definition.signature.input_arg[slot].name]
        else:
            references = _references(step.op)
        definition.signature.is_stateful = True
        for reader in definition.node_def:  # so that the tap runs before anything that may fail on its values
            if not set(references).isdisjoint(reader.input):
                reader.input.append(f"^{name}")
        stage = definition.node_def.add(name=name, op="Stage", input=references)
        stage.attr["dtypes"].list.type.extend(each.dtype.as_datatype_enum for each in step.op.outputs)
        stage.attr["shared_name"].s = self._areas[step].encode()
        definition.signature.control_output.append(name)
        definition.control_ret[name] = name


def _references(op: Any) -> list[str]:
    """A function's definition names an output by its op, the op's argument, and its place in that."""
    references = []
    for argument in op.op_def.output_arg:
        count = op.get_attr(argument.number_attr) if argument.number_attr else 1
        count = len(op.get_attr(argument.type_list_attr)) if argument.type_list_attr else count
        references += [f"{op.name}:{argument.name}:{place}" for place in range(count)]
    return references


def _unregister(names: Sequence[str]) -> None:
    for name in names:
        context.context().remove_function(name)
