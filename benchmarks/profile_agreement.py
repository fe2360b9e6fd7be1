"""Compares our profiles of real models with independent ones. Each figure is a ratio, and 1 means agreement."""

import json
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from benchmarks.harness import Figure
from tests.support import debug

RUNS = 6
VIEWS = ("scope", "graph", "code", "op")


def exact(name: str, ours: float, theirs: float, peer: str) -> Figure:
    return Figure(name, float(ours / theirs), f"x {peer}", at_most=1, at_least=1)


def close(name: str, ours: float, theirs: float, peer: str, within: float) -> Figure:
    return Figure(name, ours / theirs, f"x {peer}", at_most=1 + within, at_least=1 - within)


class Profiles:
    """Our profile and the peer's, taken in turns so that both meet the same load on the machine.

    `call(wrapped)` runs the model once. `peer_micros()` profiles one call with the peer, and gives times by op type.
    """

    def __init__(self, target, call, peer_micros) -> None:
        theirs = []

        def take_turns(wrapped):
            for _ in range(RUNS):
                theirs.append(peer_micros())
                call(wrapped)

        views = [f"profile {view}" for view in VIEWS]
        steps = [f"profile op --step {number}" for number in range(2, RUNS + 1)]
        trees = [record["data"] for record in debug(target, [f"run -p -t {RUNS}", *views, *steps], take_turns)[1][1:]]
        self.totals = [tree["total_us"] for tree in trees[: len(views)]]
        # Profilers read the wall clock, so the fastest run of each is the least disturbed.
        self.ours = min(trees[len(views) :], key=lambda tree: tree["total_us"])
        self.theirs = min(theirs[1:], key=Counter.total)

    def sum_of(self, field: str, op: str) -> float:
        return sum(row[field] or 0 for row in self.ours["children"] if op in row["name"])

    def times(self, name: str, peer: str, op: str) -> Iterator[Figure]:
        ours, theirs = self.ours["total_us"], self.theirs.total()
        their_share = sum(micros for name_of_op, micros in self.theirs.items() if op in name_of_op) / theirs
        yield close(f"{name}: largest view's total", max(self.totals), min(self.totals), "the smallest's", 1e-6)
        yield close(f"{name}: kernel time", ours, theirs, peer, 0.2)
        yield close(f"{name}: share of {op}", self.sum_of("total_us", op) / ours, their_share, peer, 0.1)


def minilm() -> Iterator[Figure]:
    import onnx
    import onnxruntime

    from tests import real_models

    path, feed = real_models.minilm(), real_models.minilm_feed()
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = 1
    session = onnxruntime.InferenceSession(path, options)

    def peer_micros():
        profiling = onnxruntime.SessionOptions()
        profiling.intra_op_num_threads, profiling.enable_profiling = 1, True
        with TemporaryDirectory() as folder:
            profiling.profile_file_prefix = f"{folder}/profile"
            peer = onnxruntime.InferenceSession(path, profiling)
            for _ in range(2):
                peer.run(None, feed)
            events = json.loads(Path(peer.end_profiling()).read_text())
        warm = max(event["ts"] for event in events if event["name"] == "model_run")
        micros = Counter()
        for event in events:
            if event["name"].endswith("_kernel_time") and event["ts"] >= warm:
                micros[event["args"]["op_name"]] += event["dur"]
        return micros

    found = Profiles(session, lambda wrapped: wrapped.run(None, feed), peer_micros)
    yield from found.times("MiniLM", "ONNX Runtime's profile", "MatMul")
    # Six layers of width 384: four projections, a feed-forward pair of 1536, and attention's two products.
    batch, length = feed["input_ids"].shape
    expected = 6 * 2 * batch * length * 384 * (4 * 384 + 2 * 1536 + 2 * length)
    yield exact("MiniLM: FLOPs of MatMul", found.sum_of("flops", "MatMul"), expected, "the architecture's")
    stored = [weight for weight in onnx.load(path).graph.initializer if weight.data_type == onnx.TensorProto.FLOAT]
    yield exact(
        "MiniLM: parameters", found.ours["params"], sum(np.prod(weight.dims) for weight in stored), "the file's"
    )


def distilgpt2() -> Iterator[Figure]:
    import torch
    from torch.utils.flop_counter import FlopCounterMode
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(1)
    model = AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", attn_implementation="eager").eval()
    ids = torch.arange(32)[None]

    def peer_micros():
        with torch.profiler.profile() as profiler:
            model(ids)
        return Counter({event.key: event.self_cpu_time_total for event in profiler.key_averages()})

    with torch.no_grad():
        found = Profiles(model, lambda wrapped: wrapped(ids), peer_micros)
        with FlopCounterMode(display=False) as counter:
            model(ids)
    yield from found.times("distilgpt2", "torch's profiler", "mm")
    yield exact("distilgpt2: FLOPs of mm", found.sum_of("flops", "mm"), counter.get_total_flops(), "FlopCounterMode")
    yield exact("distilgpt2: parameters", found.ours["params"], model.num_parameters(), "the model's")


def convnet() -> Iterator[Figure]:
    import tensorflow as tf

    v1, peer = tf.compat.v1, "tf.compat.v1.profiler"
    builder = v1.profiler.ProfileOptionBuilder
    config = v1.ConfigProto(intra_op_parallelism_threads=1, inter_op_parallelism_threads=1)
    with tf.Graph().as_default() as graph, v1.Session(config=config) as session:
        features = images = v1.placeholder(tf.float32, (16, 48, 48, 16))
        for layer in range(2):
            features = tf.nn.conv2d(features, v1.get_variable(f"w{layer}", (5, 5, 16, 16)), 1, "SAME")
        logits = tf.matmul(tf.reshape(features, (16, -1)), v1.get_variable("dense", (48 * 48 * 16, 10)))
        session.run(v1.global_variables_initializer())
        feed = {images: np.ones(images.shape, np.float32)}

        def tfprof(options: dict):
            metadata = v1.RunMetadata()
            session.run(logits, feed, v1.RunOptions(trace_level=v1.RunOptions.FULL_TRACE), metadata)
            return v1.profiler.profile(graph, metadata, cmd="scope", options=options | {"output": "none"})

        def peer_micros():
            return Counter({row.name: row.total_exec_micros for row in tfprof(builder.time_and_memory()).children})

        found = Profiles(session, lambda wrapped: wrapped.run(logits, feed), peer_micros)
        parameters = tfprof(builder.trainable_variables_parameter()).total_parameters
        flops = {row.name: row.float_ops for row in tfprof(builder.float_operation()).children}
    yield from found.times("TensorFlow convnet", peer, "Conv2D")
    for op in ("Conv2D", "MatMul"):
        theirs = sum(count for name, count in flops.items() if name.startswith(op))
        yield exact(f"TensorFlow convnet: FLOPs of {op}", found.sum_of("flops", op), theirs, peer)
    yield exact("TensorFlow convnet: parameters", found.ours["params"], parameters, peer)


def measure() -> Iterator[Figure]:
    for model in (minilm, distilgpt2, convnet):
        yield from model()
