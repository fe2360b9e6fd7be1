"""Describes the two runtimes to the layers above: their names, capabilities and exporters."""

from collections.abc import Sequence
from pathlib import Path

from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Capability, Reproduction, Run, Runtime
from tfdbg_cli.trace.values import Value


def _export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    from tfdbg_cli.runtimes.onnx.export.node import export

    return export(run, execution, folder)


def _export_difference(
    run: Run, executions: Sequence[Execution], output: Tensor, expected: Value, folder: Path
) -> Reproduction:
    from tfdbg_cli.runtimes.onnx.export.difference import export_difference

    return export_difference(run, executions, output, expected, folder)


_CAPABILITIES = GRAPH_CAPABILITIES | Capability.SOURCE | Capability.EXPORT
ONNX_RUNTIME = Runtime("onnxruntime", _CAPABILITIES | Capability.PROFILE, _export, _export_difference)
REFERENCE = Runtime("onnx reference", _CAPABILITIES, _export, _export_difference)
