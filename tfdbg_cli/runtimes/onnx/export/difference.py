"""Cuts a model down to the nodes where it diverges from another run, with a script that shows the difference."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import onnx
from onnx import GraphProto, TensorProto, helper

from tfdbg_cli.runtimes.onnx.call import call_of
from tfdbg_cli.runtimes.onnx.export.node import add_input, printable, read_by, with_output_types
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.run import Reproduction, Run
from tfdbg_cli.trace.values import Value, is_inexact, widened

_FAULT = "FAULT"
_SCRIPT = '''"""Runs model.onnx on inputs.npz. Exits with 1 if the output is not expected.npy, within rounding."""

import sys
from pathlib import Path

import numpy as np
{imports}

name = {name!r}
here = Path(__file__).parent
(output,) = {session}.run(None, dict(np.load(here / "inputs.npz")))
expected = np.load(here / "expected.npy")
if output.shape != expected.shape:
    sys.exit(f"{fault}: {{name}} has the shape {{output.shape}}, not {{expected.shape}}")
largest = float(np.abs(expected[np.isfinite(expected)]).max(initial=0))
wrong = ~np.isclose(output, expected, rtol={rtol}, atol={rtol} * largest / 10, equal_nan=True)
if wrong.any():
    with np.errstate(all="ignore"):
        worst = np.unravel_index(np.argmax(np.abs(output * 1.0 - expected) * wrong), wrong.shape)
    sys.exit(
        f"{fault}: {{wrong.sum()}} of {{wrong.size}} elements of {{name}} differ; "
        f"{{list(map(int, worst))}} is {{output[worst]:.6g}}, not {{expected[worst]:.6g}}"
    )
print(f"{{name}} is as expected")
'''


def export_difference(
    run: Run, executions: Sequence[Execution], output: Tensor, expected: Value, folder: Path
) -> Reproduction:
    backend = call_of(run).backend
    replay = backend.replay
    instructions = [replay.program.instructions[execution.node.name] for execution in executions]
    model = replay.kernels.model_around(instructions[-1], GraphProto(name="repro"))
    feed: dict[str, Value] = {}
    known: set[str] = set()
    for instruction, execution in zip(instructions, executions, strict=True):
        domains = {opset.domain for opset in model.opset_import}
        needed = replay.kernels.model_around(instruction, GraphProto()).opset_import
        model.opset_import.extend(opset for opset in needed if opset.domain not in domains)
        for name, tensor in read_by(instruction, execution, run).items():
            if name not in known:
                add_input(model.graph, name, tensor.value(), tensor.role is Role.WEIGHT, feed)
            known.add(name)
        model.graph.node.append(replay.model.self_contained(instruction.proto))
        known.update(instruction.proto.output)
    name = [*filter(None, instructions[-1].proto.output)][output.slot]
    is_narrow = is_inexact(output.dtype) and output.value().itemsize < 4
    if is_narrow:  # numpy alone cannot read most of these
        model.graph.node.append(helper.make_node("Cast", [name], [name := f"{name}.float"], to=TensorProto.FLOAT))
    model.graph.output.add(name=name)
    onnx.save(with_output_types(model), folder / "model.onnx")
    np.save(folder / "expected.npy", widened(expected), allow_pickle=False)
    imports, session = backend.loading_code()
    rtol = 1e-3 if is_narrow else 1e-5
    source = _SCRIPT.format(imports=imports, session=session, name=printable(output.name), fault=_FAULT, rtol=rtol)
    return write_and_run(folder, source, feed, _FAULT)
