"""Rewrites the table in runtimes.md from the adapters' own declarations. Needs every runtime installed."""

import re
from importlib import import_module
from pathlib import Path

from tfdbg_cli.trace.run import Capability

PAGE = Path(__file__).with_name("runtimes.md")

_ROWS = {
    "[ONNX Runtime](runtimes/onnx.md)": "runtimes.onnx.runtime:ONNX_RUNTIME",
    "[ONNX reference evaluator](runtimes/onnx.md)": "runtimes.onnx.runtime:REFERENCE",
    "[PyTorch](runtimes/pytorch.md)": "runtimes.torch.adapter:RUNTIME",
    "[JAX](runtimes/jax.md), transformed": "runtimes.jax.graph.call:RUNTIME",
    "[JAX](runtimes/jax.md), eager": "runtimes.jax.eager.tracer:EAGER_RUNTIME",
    "[TensorFlow](runtimes/tensorflow.md), graphs": "runtimes.tensorflow.graph.call:RUNTIME",
    "[TensorFlow](runtimes/tensorflow.md), eager": "runtimes.tensorflow.eager.tracer:EAGER_RUNTIME",
    "[TVM](runtimes/tvm.md)": "runtimes.tvm.call:RUNTIME",
    "OpenVINO": "plugins.openvino.program:RUNTIME",
    "LiteRT": "plugins.litert.runtime:RUNTIME",
}
_COLUMNS = {
    Capability.VALUES: "values",
    Capability.SOURCE: "source lines",
    Capability.STEP: "step",
    Capability.INJECT: "inject",
    Capability.REVERSE: "go back",
    Capability.REPLAY: "replay",
    Capability.PROFILE: "profile",
    Capability.EXPORT: "repro",
}


def table() -> str:
    lines = [["Runtime", *_COLUMNS.values()], ["---"] * (len(_COLUMNS) + 1)]
    for label, place in _ROWS.items():
        module, _, name = place.partition(":")
        declared = getattr(import_module(f"tfdbg_cli.{module}"), name).capabilities
        lines.append([label, *("yes" if capability in declared else "no" for capability in _COLUMNS)])
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


if __name__ == "__main__":
    PAGE.write_text(re.sub(r"(?m)(?:^\|.*\n)+", table(), PAGE.read_text(), count=1))
