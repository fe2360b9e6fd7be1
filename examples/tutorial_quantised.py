"""Quantises a small attention classifier to int8, and prints what that costs. See docs/tutorials/int8.md.

python tutorial_quantised.py            writes float.onnx, int8.onnx and batch.npz
python tutorial_quantised.py NODE...    the same, but int8.onnx leaves these nodes in float32
"""

import logging
import sys

import numpy as np
import onnx
import onnx.parser
import onnxruntime
from onnxruntime.quantization import CalibrationDataReader, quantize_static

MODEL = """
<ir_version: 9, opset_import: ["" : 17]>
classifier (float[200, 12, 16] words, float[200, 1, 12] mask) => (float[200, 1, 4] logits) {
    [encode] encoded = MatMul(words, w_encode)
    [keys] keys = Transpose<perm = [0, 2, 1]>(encoded)
    [score] scores = MatMul(query, keys)
    [add_mask] masked = Add(scores, mask)
    [softmax] attention = Softmax(masked)
    [pool] pooled = MatMul(attention, encoded)
    [classify] logits = MatMul(pooled, w_classes)
}
"""

rng = np.random.default_rng(0)
weights = {
    "w_encode": rng.normal(size=(16, 16)) / 4,
    "query": rng.normal(size=(1, 16)),
    "w_classes": rng.normal(size=(16, 4)),
}
is_padding = np.arange(12) >= rng.integers(6, 13, size=(200, 1, 1))
batch = {"words": rng.normal(size=(200, 12, 16)).astype(np.float32), "mask": is_padding * np.float32(-10000)}


class Calibration(CalibrationDataReader):
    def __init__(self):
        self.batches = iter([batch])

    def get_next(self):
        return next(self.batches, None)


def classes(path):
    return onnxruntime.InferenceSession(path).run(None, batch)[0].argmax(-1)


model = onnx.parser.parse_model(MODEL)
model.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
onnx.save(model, "float.onnx")
np.savez("batch.npz", **batch)

logging.disable(logging.WARNING)  # the quantiser's advice on large models
quantize_static("float.onnx", "int8.onnx", Calibration(), nodes_to_exclude=sys.argv[1:])
print(f"int8 gives the same class for {np.mean(classes('int8.onnx') == classes('float.onnx')):.0%} of sentences")
