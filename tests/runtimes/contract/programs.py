"""One computation on every runtime: tanh(sqrt(x)) * 2."""

import runpy
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

from tests.onnx_models import build, floats, node
from tfdbg_cli import DebugGraphDecoratorRegistry


@dataclass
class Program:
    target: object
    call: Callable  # of (the target or its wrapper, x), giving a numpy array
    runtime: str | None = None


def onnx_model():
    nodes = [node("Sqrt", "sqrt", ["x"]), node("Tanh", "tanh", ["sqrt_out"]), node("Mul", "mul", ["tanh_out", "two"])]
    return build(nodes, {"x": floats([[1, 2, 3], [4, 5, 6]])}, {"two": floats(2)})


def onnx_runtime():
    return Program(onnx_model().session, lambda session, x: session.run(None, {"x": x})[0])


def onnx_reference():
    from onnx.reference import ReferenceEvaluator

    return Program(ReferenceEvaluator(onnx_model().proto), lambda session, x: session.run(None, {"x": x})[0])


def torch_module():
    torch = pytest.importorskip("torch")

    class Model(torch.nn.Module):
        def forward(self, x):
            return torch.tanh(torch.sqrt(x)) * 2

    return Program(Model(), lambda module, x: module(torch.tensor(x)).numpy())


def jax_function():
    jax = pytest.importorskip("jax")
    function = jax.jit(lambda x: jax.numpy.tanh(jax.numpy.sqrt(x)) * 2)
    return Program(function, lambda function, x: np.asarray(function(x)))


def tensorflow_function():
    tf = pytest.importorskip("tensorflow")
    function = tf.function(lambda x: tf.tanh(tf.sqrt(x)) * 2, autograph=False)
    return Program(function, lambda function, x: function(tf.constant(x)).numpy())


def tensorflow_eager():
    tf = pytest.importorskip("tensorflow")
    return Program(lambda x: tf.tanh(tf.sqrt(x)) * 2, lambda function, x: function(tf.constant(x)).numpy())


def tensorflow_session():
    tf = pytest.importorskip("tensorflow")
    with tf.Graph().as_default() as graph:
        given = tf.compat.v1.placeholder(tf.float32, name="x")
        result = tf.tanh(tf.sqrt(given)) * 2
    return Program(tf.compat.v1.Session(graph=graph), lambda session, x: session.run(result, {given: x}))


def tvm_machine():
    tvm = pytest.importorskip("tvm")
    from tvm import relax
    from tvm.relax.frontend.onnx import from_onnx

    module = from_onnx(onnx_model().proto, shape_dict={"x": [2, 3]})
    machine = relax.VirtualMachine(tvm.compile(module, "llvm"), tvm.cpu())
    return Program(machine, lambda machine, x: machine["main"](tvm.runtime.tensor(x)).numpy())


def openvino_compiled_model():
    ov = pytest.importorskip("openvino")
    model = ov.Core().read_model(onnx_model().proto.SerializeToString())
    compiled = ov.compile_model(model, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return Program(compiled, lambda compiled, x, source=model: compiled(x)[0])


def litert_content():
    from tests.plugins.litert_models import Builder

    model = Builder({"x": (2, 3)})
    return model.finish(model.op("MUL", "mul", model.op("TANH", "tanh", model.op("SQRT", "sqrt", "x")), floats(2)))


def litert_interpreter():
    interpreter = pytest.importorskip("ai_edge_litert.interpreter").Interpreter(model_content=litert_content())
    interpreter.allocate_tensors()

    def call(interpreter, x):
        interpreter.set_tensor(interpreter.get_input_details()[0]["index"], x)
        interpreter.invoke()
        return interpreter.get_tensor(interpreter.get_output_details()[0]["index"])

    return Program(interpreter, call)


def numpy_example():
    example = runpy.run_path(str(Path(__file__).parents[3] / "examples/numpy_runtime.py"))
    DebugGraphDecoratorRegistry.register_factory("numpy_runtime", example["Decorator"])
    steps = [("sqrt", "sqrt", ["x"]), ("tanh", "tanh", ["sqrt"]), ("mul", "multiply", ["tanh", "two"])]
    return Program(example["Program"](steps, {"two": floats(2)}), lambda program, x: program.run(x=x), "numpy_runtime")


PROGRAMS = [
    *(onnx_runtime, onnx_reference, torch_module, jax_function),
    *(tensorflow_function, tensorflow_eager, tensorflow_session, tvm_machine, numpy_example),
    *(openvino_compiled_model, litert_interpreter),
]
