"""Rewrites the table in runtimes/README.md from the adapters' declarations: `python -m docs.make_runtimes`.

It needs every runtime installed.
"""

import re
from importlib import import_module
from pathlib import Path

from tfdbg_cli.trace.run import Capability

PAGE = Path(__file__).parent / "runtimes/README.md"

_ROWS = {
    "[ONNX Runtime](onnx.md)": "runtimes.onnx.runtime:ONNX_RUNTIME",
    "[ONNX reference evaluator](onnx.md)": "runtimes.onnx.runtime:REFERENCE",
    "[PyTorch](pytorch.md)": "runtimes.torch.adapter:RUNTIME",
    "[JAX](jax.md), transformed": "runtimes.jax.graph.call:RUNTIME",
    "[JAX](jax.md), eager": "runtimes.jax.eager.tracer:EAGER_RUNTIME",
    "[TensorFlow](tensorflow.md), graphs": "runtimes.tensorflow.graph.call:RUNTIME",
    "[TensorFlow](tensorflow.md), eager": "runtimes.tensorflow.eager.tracer:EAGER_RUNTIME",
    "[TVM](tvm.md)": "runtimes.tvm.call:RUNTIME",
    "[OpenVINO](openvino-litert.md)": "plugins.openvino.program:RUNTIME",
    "[LiteRT](openvino-litert.md)": "plugins.litert.runtime:RUNTIME",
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
