"""A compiled model together with the model that it was compiled from, and one call of it."""

import time
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import openvino as ov
from openvino.utils.data_helpers import OVDict

from tfdbg_cli.plugin import GRAPH_CAPABILITIES, Capability, Profile, Runtime, Timing, Unsupported
from tfdbg_cli.plugins.op_graph import Names, OpGraphCall, Value, own_calls
from tfdbg_cli.plugins.openvino.graph import IrGraph
from tfdbg_cli.plugins.openvino.kernels import PRECISION, own_core
from tfdbg_cli.plugins.openvino.values import as_stored, dtype_of, tensor_of, value_of

RUNTIME = Runtime("OpenVINO", GRAPH_CAPABILITIES | Capability.PROFILE)
_DTYPES = {"f32": "float32", "f16": "float16", "bf16": "bfloat16", "i8": "int8", "u8": "uint8", "i32": "int32"}

# Finds the model that a program was compiled from, given a feed that it takes. Raises Unsupported if it cannot.
Source = Callable[["Program", Mapping[str, Value]], ov.Model]


class Program:
    """A compiled model does not give back its graph, so that comes from `source`, when it is first needed."""

    def __init__(self, compiled: ov.CompiledModel, source: Source) -> None:
        # Another object for the same compiled model, so that this one does not keep the program's own alive.
        self.compiled = ov.CompiledModel(compiled)
        self.input_ports, self.output_ports = compiled.inputs, compiled.outputs
        self.inputs, self.outputs = _names_of(self.input_ports), _names_of(self.output_ports)
        self._source = source
        self._model: ov.Model | None = None
        self._graph: IrGraph | None = None

    def model(self, feed: Mapping[str, Value]) -> ov.Model:
        if self._model is None:
            with own_calls():
                self._model = self._source(self, feed)
        return self._model

    def graph(self, feed: Mapping[str, Value]) -> IrGraph:
        if self._graph is None:
            self._graph = IrGraph(self.model(feed), self.inputs, self.outputs)
        return self._graph

    @cached_property
    def device(self) -> str:
        devices = self.compiled.get_property("EXECUTION_DEVICES")
        return str(devices if isinstance(devices, str) else devices[0]).strip("()")

    @cached_property
    def precision(self) -> str | None:
        """The type that the device computes float32 ops in. None if it does not say."""
        is_known = PRECISION in self.compiled.get_property("SUPPORTED_PROPERTIES")
        return self.compiled.get_property(PRECISION).get_type_name() if is_known else None

    @cached_property
    def notices(self) -> list[str]:
        if self.device == "CPU" and self.precision in (None, "f32"):
            return []
        where = f"on {self.device}" + (f" in {self.precision}" if self.precision else "")
        return [f"OpenVINO runs this model {where}. The tensors inside it are from a replay on the CPU, in float32."]

    def compile_alike(self, model: ov.Model, config: Mapping[str, Any]) -> ov.CompiledModel:
        """Compile a model for the same device and precision."""
        precision = {PRECISION: self.precision} if self.precision else {}
        return own_core().compile_model(model, self.device, {**precision, **config})

    def tensors_for(self, feed: Mapping[str, Value]) -> list[ov.Tensor]:
        ports = zip(self.inputs, self.input_ports, strict=True)
        return [tensor_of(feed[name], port.get_element_type()) for name, port in ports]

    def feed_of(self, request: ov.InferRequest, inputs: Any) -> dict[str, Value]:
        """What a request will read: `inputs`, in any form that `infer` takes, and else the tensors that it holds."""
        if isinstance(inputs, Mapping):
            given = {self._position_of(key): data for key, data in inputs.items()}
        elif isinstance(inputs, tuple) or (isinstance(inputs, list) and not self._is_one_input(inputs)):
            given = dict(enumerate(inputs))
        else:
            given = {} if inputs is None else {0: inputs}
        feed = {}
        for position, (name, port) in enumerate(zip(self.inputs, self.input_ports, strict=True)):
            data = given[position] if position in given else request.get_input_tensor(position)
            is_tensor = isinstance(data, ov.Tensor)
            feed[name] = value_of(data) if is_tensor else np.asarray(data, dtype_of(port.get_element_type()))
        return feed | {state.name: value_of(state.state).copy() for state in request.query_state()}

    def _is_one_input(self, items: list[Any]) -> bool:
        return len(self.inputs) == 1 and not any(isinstance(item, np.ndarray | ov.Tensor) for item in items)

    def _position_of(self, key: Any) -> int:
        return (
            key
            if isinstance(key, int)
            else self.input_ports.index(self.compiled.input(key) if isinstance(key, str) else key)
        )


class InferCall(OpGraphCall[OVDict]):
    """One inference of a request. `infer` makes it as the program asked, and returns the results."""

    runtime = RUNTIME

    def __init__(
        self, program: Program, request: ov.InferRequest, feed: Mapping[str, Value], infer: Callable[[], OVDict]
    ) -> None:
        super().__init__(feed)
        self._program, self._request, self._infer = program, request, infer
        self.fetches, self.notices = program.outputs, program.notices

    def graph(self) -> IrGraph:
        return self._program.graph(self._feed)

    def run(self) -> OVDict:
        with own_calls():
            return self._infer()

    def outputs(self, result: OVDict) -> Mapping[str, Value]:
        program = self._program
        named = zip(program.outputs, program.output_ports, strict=True)
        return {name: as_stored(result[port], port.get_element_type()) for name, port in named}

    def package(self, outputs: Mapping[str, Value]) -> OVDict:
        """The values go into the request too, since a program may read its results from there."""
        for position, name in enumerate(self._program.outputs):
            tensor = self._request.get_output_tensor(position)
            tensor.shape = list(outputs[name].shape)
            value_of(tensor)[...] = outputs[name]
        return self._request.results

    def profile(self) -> Profile:
        """Counters must be asked for when a model is compiled, so a second copy is compiled and timed."""
        program = self._program
        if len(self._feed) > len(program.inputs):
            raise Unsupported("A model with a state cannot be timed without changing that state.")
        with own_calls():
            compiled = program.compile_alike(program.model(self._feed), {"PERF_COUNT": True})
            # A request's counters are averages over its inferences, and the first one prepares the weights.
            compiled.create_infer_request().infer(program.tensors_for(self._feed))
            request, tensors = compiled.create_infer_request(), program.tensors_for(self._feed)
            began = time.perf_counter()
            request.infer(tensors, share_outputs=True)
            wall_us = (time.perf_counter() - began) * 1e6
        timings = _timings(request, compiled.get_runtime_model(), self.graph().nodes_by_op_name)
        return Profile(wall_us, timings, f"OpenVINO's performance counters, on {program.device}")


def _timings(request: ov.InferRequest, kernels: ov.Model, nodes: Mapping[str, str]) -> list[Timing]:
    """The counters have no start times, so the kernels are laid end to end."""
    fused = {op.get_friendly_name(): op.get_rt_info()["originalLayersNames"].astype(str) for op in kernels.get_ops()}
    timings, start_us = [], 0.0
    for counter in request.profiling_info:
        if counter.status == ov.ProfilingInfo.Status.EXECUTED:
            names = dict.fromkeys([*fused.get(counter.node_name, "").split(","), counter.node_name])
            duration_us = counter.real_time.total_seconds() * 1e6
            computed = tuple(nodes[name] for name in names if name in nodes)
            dtype = _DTYPES.get(counter.exec_type.rpartition("_")[2].lower(), "")  # as in brgemm_avx512_f32
            timings.append(Timing(counter.node_name, counter.node_type, computed, start_us, duration_us, dtype=dtype))
            start_us += duration_us
    return timings


def _names_of(ports: Sequence[ov.ConstOutput]) -> list[str]:
    """A port may have several names. The one that its node is named after is the one that the model's maker gave."""
    names = Names()

    def name_of(port: ov.ConstOutput) -> str:
        own = port.get_node().get_friendly_name().removesuffix("/sink_port_0")
        return str(own if own in port.get_names() else min(port.get_names(), default=own))

    return [names.claim(name_of(port)) for port in ports]
