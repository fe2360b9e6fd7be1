"""A sampler whose Loop lowers a noise level for more steps than there is noise. It does not import tfdbg.

Try `tfdbg check examples/onnx_loop.py`, or `tfdbg examples/onnx_loop.py` and then `break if nan` and `continue`.
"""

import numpy as np
import onnx.parser
import onnxruntime

MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
sampler (float[2] start, int64 steps) => (float[2] sample) <float full = {1}, float decrement = {0.18}> {
    [denoise] sample, left = Loop(steps, "", start, full) <
        body = step (int64 i, bool going, float[2] state, float level) => (bool still, float[2] next, float lower) {
            [go_on] still = Identity(going)
            [lower_level] lower = Sub(level, decrement)
            [noise_scale] scale = Sqrt(lower)
            [update] next = Mul(state, scale)
        }
    >
}
"""

session = onnxruntime.InferenceSession(onnx.parser.parse_model(MODEL).SerializeToString())
print(session.run(None, {"start": np.array([0.5, -1], np.float32), "steps": np.array(8)})[0])
