"""Cuts a model down to one node, with the values that it read and a script that runs it."""

from collections.abc import Mapping
from pathlib import Path

import onnx
from onnx import GraphProto, TensorProto, helper, numpy_helper

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.onnx.call import call_of
from tfdbg_cli.runtimes.onnx.replay.kernels import element_type
from tfdbg_cli.runtimes.onnx.replay.program import Instruction
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.run import Reproduction, Run
from tfdbg_cli.trace.values import Value, is_sequence

_FAULT = "FAULT"
_MOST_STORED_BYTES = 512 << 20  # a model is at most 2 GB
_NUMPY_SAVEZ_PARAMETERS = ("file", "allow_pickle")

_SCRIPT = '''"""Runs the node in model.onnx on inputs.npz. Exits with 1 if it raises or gives a NaN or an Inf."""

import sys
from pathlib import Path

import numpy as np
{imports}

node = {node!r}
here = Path(__file__).parent
feed = dict(np.load(here / "inputs.npz"))
try:
    outputs = {session}.run(None, feed)
except Exception as error:
    sys.exit(f"{fault}: {{node}} raised " + " ".join(str(error).split()))
for output in outputs:
    for value in map(np.asarray, output if isinstance(output, list) else [output]):
        if value.dtype.kind in "fc" and not np.isfinite(value).all():
            nan, inf = np.isnan(value).sum(), np.isinf(value).sum()
            first = np.argwhere(~np.isfinite(value))[0].tolist()
            sys.exit(f"{fault}: {{node}} gave {{nan}} NaN and {{inf}} Inf, the first at {{first}}")
print(f"{{node}} ran, and its outputs are finite")
'''


def export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    backend = call_of(run).backend
    replay = backend.replay
    instruction = replay.program.instructions[execution.node.name]
    tensors = read_by(instruction, execution, run)
    model = replay.kernels.model_around(instruction, GraphProto(name="repro"))
    feed: dict[str, Value] = {}
    for name, tensor in tensors.items():
        add_input(model.graph, name, tensor.value(), tensor.role is Role.WEIGHT, feed)
    model.graph.node.append(replay.model.self_contained(instruction.proto))
    _add_outputs(model.graph, execution)
    onnx.save(with_output_types(model), folder / "model.onnx")
    imports, session = backend.loading_code()
    source = _SCRIPT.format(imports=imports, session=session, node=printable(instruction.node.name), fault=_FAULT)
    return write_and_run(folder, source, feed, _FAULT)


def printable(name: str) -> str:
    """A name that a script can print safely, with any control characters escaped."""
    return name if name.isprintable() else repr(name)


def read_by(instruction: Instruction, execution: Execution, run: Run) -> Mapping[str, Tensor]:
    """The tensors that an execution read, by their names in the protobuf."""
    tensors = dict(zip([*filter(None, instruction.proto.input), *instruction.captured], execution.inputs, strict=False))
    for name, ours in instruction.captured.items():
        in_scope = [
            tensor for tensor in run.named(ours) if tensor.iteration == execution.iteration[: len(tensor.iteration)]
        ]
        tensors.setdefault(name, in_scope[-1])
    return tensors


def add_input(graph: GraphProto, name: str, value: Value, is_weight: bool, feed: dict[str, Value]) -> None:
    if is_sequence(value):
        items = [f"{name}.{position}" for position in range(len(value))]
        for item, content in zip(items, value, strict=True):
            add_input(graph, item, content, is_weight, feed)
        graph.node.append(helper.make_node("SequenceConstruct" if items else "SequenceEmpty", items, [name]))
    elif value.dtype == object and not all(isinstance(item, str | bytes) for item in value.flat):
        raise Unsupported(f"{name} is a map or an empty optional, which a file of inputs cannot hold.")
    elif (is_weight and value.nbytes < _MOST_STORED_BYTES) or not _fits_npz(name, value):
        graph.initializer.append(numpy_helper.from_array(value, name))
    else:
        graph.input.append(helper.make_tensor_value_info(name, element_type(value), value.shape))
        feed[name] = value


def _fits_npz(name: str, value: Value) -> bool:
    return value.dtype.isbuiltin == 1 and value.dtype != object and name not in _NUMPY_SAVEZ_PARAMETERS


def _add_outputs(graph: GraphProto, execution: Execution) -> None:
    dtypes = [tensor.dtype for tensor in execution.outputs]
    for slot, name in enumerate(filter(None, graph.node[-1].output)):
        if dtypes and dtypes[slot].startswith(("bfloat", "float8", "float4")):  # numpy alone cannot read these
            graph.node.append(helper.make_node("Cast", [name], [name := f"{name}.float"], to=TensorProto.FLOAT))
        graph.output.add(name=name)


def with_output_types(model: onnx.ModelProto) -> onnx.ModelProto:
    """Runtimes infer them, but the checker and most viewers want them declared."""
    return onnx.shape_inference.infer_shapes(model)
