"""Compiles an ONNX model with TVM. Its scaling layer divides 0 by 0 on a row that the ReLU has emptied.

tfdbg check examples/tvm_onnx_model.py    names the ONNX node
tfdbg examples/tvm_onnx_model.py          stops before the call, to browse, step and inject
"""

import numpy as np
import tvm
from onnx import TensorProto, helper, numpy_helper
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

weight = np.arange(1, 13, dtype=np.float32).reshape(3, 4)
graph = helper.make_graph(
    [
        helper.make_node("MatMul", ["x", "weight"], ["projected"], name="project"),
        helper.make_node("Relu", ["projected"], ["active"], name="activate"),
        helper.make_node("ReduceSum", ["active", "axes"], ["total"], name="add_up"),
        helper.make_node("Div", ["active", "total"], ["shares"], name="scale"),
    ],
    "shares",
    [helper.make_tensor_value_info("x", TensorProto.FLOAT, [2, 3])],
    [helper.make_tensor_value_info("shares", TensorProto.FLOAT, [2, 4])],
    [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(np.array([1]), "axes")],
)
model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)])

vm = relax.VirtualMachine(tvm.compile(from_onnx(model), "llvm"), tvm.cpu())
x = np.array([[1, 2, 3], [-1, -2, -3]], np.float32)
print("shares:", vm["main"](tvm.runtime.tensor(x)).numpy().astype(float).round(2).tolist())
