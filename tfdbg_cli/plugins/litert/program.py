"""One subgraph of an interpreter's model, and one call of it."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from types import ModuleType
from typing import Any

import numpy as np

from tfdbg_cli.plugin import Unsupported
from tfdbg_cli.plugins.litert import internals
from tfdbg_cli.plugins.litert.flatbuffer import FlatBuffer, text_of
from tfdbg_cli.plugins.litert.graph import LiteGraph
from tfdbg_cli.plugins.litert.kernels import read_tensor
from tfdbg_cli.plugins.litert.runtime import RUNTIME
from tfdbg_cli.plugins.litert.values import Units
from tfdbg_cli.plugins.op_graph import Names, OpGraphCall, Value, own_calls

Stored = dict[str, Value]  # inputs or results by name, as the interpreter takes and gives them


@dataclass(frozen=True)
class Port:
    """An input, an output or a state of a subgraph."""

    index: int
    units: Units
    shape: tuple[int | str, ...] = ()


class Program:
    """It holds no reference to the interpreter, which refuses to run while a signature runner of it is alive."""

    def __init__(self, module: ModuleType, content: Any, target: Any) -> None:
        """`target` is an interpreter or a signature runner. `content` is its model's bytes, or None if not known."""
        self._module, self._content = module, content
        if isinstance(target, module.SignatureRunner):
            self.subgraph = internals.interpreter_and_subgraph(target)[1]
            inputs, outputs = target.get_input_details(), target.get_output_details()
        else:
            self.subgraph = 0
            inputs, outputs = _named_details(target)
        self.inputs = {name: _port(details) for name, details in inputs.items()}
        self.outputs = {name: _port(details) for name, details in outputs.items()}
        self.states = self._find_states() if content is not None else {}
        self.fed = self.inputs | self.states
        self.dequantized = {name for name, port in (self.fed | self.outputs).items() if port.units.is_quantised}
        self._graph: LiteGraph | None = None

    def _find_states(self) -> dict[str, Port]:
        """A recurrent layer's state is a tensor that is marked as a variable. This does not unpack the whole file."""
        schema = internals.schema_for(self._module)
        subgraph = schema.Model.GetRootAs(self._content, 0).Subgraphs(self.subgraph)
        found = [index for index in range(subgraph.TensorsLength()) if subgraph.Tensors(index).IsVariable()]
        if not found:
            return {}
        file, names = FlatBuffer(self._content, self._module), Names([*self.inputs, *self.outputs])
        tensors = file.model.subgraphs[self.subgraph].tensors
        return {
            names.claim(text_of(tensors[index].name)): Port(index, file.units_of(tensors[index])) for index in found
        }

    def graph(self, interpreter: Any) -> LiteGraph:
        if self._content is None:
            raise Unsupported(
                "The interpreter does not give back its model, and its file was not found. "
                "Make it with model_content, or run the script under tfdbg."
            )
        if self._graph is None:
            feeds, results = ({name: port.index for name, port in ports.items()} for ports in (self.fed, self.outputs))
            # The replay uses a delegate if the program does, since the two round integers differently.
            delegates = internals.has_delegate(interpreter)
            self._graph = LiteGraph(FlatBuffer(self._content, self._module), self.subgraph, feeds, results, delegates)
            self.dequantized |= self._graph.dequantized
        return self._graph

    def read(self, interpreter: Any, ports: Mapping[str, Port]) -> Stored:
        return {name: read_tensor(interpreter, port.index, self.subgraph) for name, port in ports.items()}

    def read_states(self, interpreter: Any) -> Stored:
        """Before the tensors are first allocated, a state is all zeros."""
        with suppress(ValueError):
            return self.read(interpreter, self.states)
        details = {found["index"]: found for found in interpreter.get_tensor_details(self.subgraph)}
        zeros = {name: np.zeros(details[port.index]["shape"], np.float32) for name, port in self.states.items()}
        return {name: self.states[name].units.stored(value) for name, value in zeros.items()}


class InvokeCall(OpGraphCall[Stored]):
    """`invoke` makes the call as the program asked, and returns the results."""

    runtime = RUNTIME

    def __init__(self, program: Program, interpreter: Any, inputs: Stored, invoke: Callable[[], Stored]) -> None:
        given = inputs | program.read_states(interpreter)
        super().__init__({name: port.units.real(np.asarray(given[name])) for name, port in program.fed.items()})
        self._program, self._interpreter, self._invoke = program, interpreter, invoke
        self.fetches, self.dequantized = list(program.outputs), program.dequantized

    def graph(self) -> LiteGraph:
        return self._program.graph(self._interpreter)

    def run(self) -> Stored:
        with own_calls():
            return self._invoke()

    def outputs(self, result: Stored) -> Mapping[str, Value]:
        return {name: port.units.real(np.asarray(result[name])) for name, port in self._program.outputs.items()}

    def package(self, outputs: Mapping[str, Value]) -> Stored:
        return {name: port.units.stored(outputs[name]) for name, port in self._program.outputs.items()}


def _named_details(interpreter: Any) -> list[dict[str, Any]]:
    """The inputs and the outputs of the first subgraph, under its signature's names if it has one."""
    lists = [interpreter.get_input_details(), interpreter.get_output_details()]
    names: dict[tuple[int, str], str] = {}
    for key in interpreter.get_signature_list():
        runner = interpreter.get_signature_runner(key)
        if internals.interpreter_and_subgraph(runner)[1] == 0:
            for side, named in enumerate((runner.get_input_details(), runner.get_output_details())):
                names |= {(side, details["index"]): name for name, details in named.items()}
    taken = Names()
    return [
        {taken.claim(names.get((side, details["index"]), details["name"])): details for details in listed}
        for side, listed in enumerate(lists)
    ]


def _port(details: Mapping[str, Any]) -> Port:
    scaling = details["quantization_parameters"]
    units = Units.of(details["dtype"], scaling["scales"], scaling["zero_points"], scaling["quantized_dimension"])
    return Port(
        int(details["index"]), units, tuple(int(size) if size >= 0 else "" for size in details["shape_signature"])
    )
