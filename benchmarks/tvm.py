"""What watching costs on an ONNX model compiled by TVM."""

from collections.abc import Iterator

import numpy as np
import tvm
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from benchmarks.harness import Figure, Latest, ratios
from tests.onnx_models import build, floats, node
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tvm.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan


def perceptron(batch: int, width: int):
    random = np.random.default_rng(0)
    nodes, weights, source = [], {}, "x"
    for layer in range(3):
        weights[f"w{layer}"] = floats(random.normal(size=(width, width)) / width**0.5)
        nodes += [
            node("MatMul", f"dense{layer}", [source, f"w{layer}"]),
            node("Relu", f"relu{layer}", [f"dense{layer}_out"]),
        ]
        source = f"relu{layer}_out"
    x = floats(random.normal(size=(batch, width)))
    module = from_onnx(build(nodes, {"x": x}, weights).proto, {"x": list(x.shape)})
    return tvm.compile(module, "llvm"), tvm.runtime.tensor(x)


def costs(batch: int, width: int) -> dict[str, float]:
    """One machine serves all: where its buffers happen to lie moves its speed by a quarter."""
    executable, x = perceptron(batch, width)
    vm = relax.VirtualMachine(executable, tvm.cpu())

    def calling(level: Level):
        watched = create_decorator(None).decorate(vm, Attachment(Latest(Plan(level))))
        return lambda: watched["main"](x)

    return ratios(lambda: vm["main"](x), {"check": calling(Level.CHECK), "all values": calling(Level.VALUES)}, 15, 10)


def measure() -> Iterator[Figure]:
    for batch, width in ((64, 256), (16, 128)):
        for name, ratio in costs(batch, width).items():
            yield Figure(f"TVM perceptron {batch}x{width}, {name}", ratio, "x plain", at_most=1.3)
