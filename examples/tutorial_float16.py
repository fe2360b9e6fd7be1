"""Writes a small transformer, an input for it, and a float16 copy that gives NaN. See docs/tutorials/float16.md."""

import numpy as np
import onnx
import onnx.parser
from onnxruntime.transformers.float16 import convert_float_to_float16
from onnxruntime.transformers.onnx_model import OnnxModel

VOCABULARY, LENGTH, WIDTH, HIDDEN = 50, 8, 16, 64
LAYER = """
    ["L/attn/norm"] "L/attn/x" = LayerNormalization(IN, gain)
    ["L/attn/query"] "L/attn/q" = MatMul("L/attn/x", "L/w_query")
    ["L/attn/keys"] "L/attn/k" = Transpose("L/attn/x")
    ["L/attn/dot"] "L/attn/scores" = MatMul("L/attn/q", "L/attn/k")
    ["L/attn/mask"] "L/attn/masked" = Add("L/attn/scores", causal)
    ["L/attn/softmax"] "L/attn/weights" = Softmax("L/attn/masked")
    ["L/attn/mix"] "L/attn/out" = MatMul("L/attn/weights", "L/attn/x")
    ["L/attn/add"] "L/attn/sum" = Add(IN, "L/attn/out")
    ["L/ffn/norm"] "L/ffn/x" = LayerNormalization("L/attn/sum", gain)
    ["L/ffn/up"] "L/ffn/wide" = MatMul("L/ffn/x", "L/w_up")
    ["L/ffn/relu"] "L/ffn/active" = Relu("L/ffn/wide")
    ["L/ffn/down"] "L/ffn/out" = MatMul("L/ffn/active", "L/w_down")
    ["L/ffn/add"] "L/hidden" = Add("L/attn/sum", "L/ffn/out")
"""
MODEL = f"""
<ir_version: 9, opset_import: ["" : 17]>
transformer (int64[{LENGTH}] tokens) => (float[1, {LENGTH}, {VOCABULARY}] logits) <int64[1] first = {{0}}> {{
    [embed] embedded = Gather(table, tokens)
    {LAYER.replace("IN", "embedded").replace("L/", "layer0/")}
    {LAYER.replace("IN", '"layer0/hidden"').replace("L/", "layer1/")}
    [add_batch] batched = Unsqueeze("layer1/hidden", first)
    [final_norm] normed = LayerNormalization(batched, gain)
    [head] logits = MatMul(normed, w_head)
}}
"""

rng = np.random.default_rng(0)
weights = {
    "table": rng.normal(size=(VOCABULARY, WIDTH)),
    "gain": np.ones(WIDTH),
    "causal": np.triu(np.full((LENGTH, LENGTH), -np.inf), 1),
    "w_head": rng.normal(size=(WIDTH, VOCABULARY)) / 4,
}
for layer in ("layer0", "layer1"):
    weights[f"{layer}/w_query"] = rng.normal(size=(WIDTH, WIDTH)) / 16
    weights[f"{layer}/w_up"] = rng.normal(size=(WIDTH, HIDDEN)) / 4
    weights[f"{layer}/w_down"] = rng.normal(size=(HIDDEN, WIDTH)) / 8
# Models trained in bfloat16 often grow one huge channel like this.
weights["layer1/w_up"][:, 7] *= 200
weights["layer1/w_down"][7, 3] = 500

model = onnx.parser.parse_model(MODEL)
model.graph.initializer.extend(onnx.numpy_helper.from_array(w.astype(np.float32), name) for name, w in weights.items())
onnx.save(model, "float32.onnx")
np.save("tokens.npy", rng.integers(VOCABULARY, size=LENGTH))

OnnxModel(convert_float_to_float16(model, keep_io_types=True)).save_model_to_file("float16.onnx")
