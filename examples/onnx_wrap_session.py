"""Wraps an ONNX Runtime session, and adds a filter and a command of its own.

The model's output grows with each call. Try `run -f large`, then `largest`.
"""

import numpy as np
import onnx.parser
import onnxruntime

import tfdbg_cli

MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
recurrence (float[4] state) => (float[4] next) <float gain = {3}, float[4] bias = {0.1, -0.2, 0.3, 0}> {
    [amplify] scaled = Mul(state, gain)
    [shift] shifted = Add(scaled, bias)
    [activate] next = LeakyRelu(shifted)
}
"""

session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
session = tfdbg_cli.wrap(session)


def largest(args, screen_info=None):
    peaks = {tensor.name: abs(tensor.value()).max() for tensor in session.current_run.tensors}
    return tfdbg_cli.RichTextLines([f"{name}: {peak:g}" for name, peak in peaks.items()])


session.add_tensor_filter("large", lambda datum, tensor: abs(tensor).max() > 1e4)
session.register_command_handler("largest", largest, "Show the largest magnitude in each tensor.")

step = session.make_callable("next", ["state"])
state = np.ones(4, np.float32)
for _ in range(12):
    state = step(state)
print(state)
