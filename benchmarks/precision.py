"""`tfdbg precision` on flan-t5-small's encoder and on MiniLM, beside the converters' own tools.

Each tool gets the first 48 sentences, or the one of them that it can take. Every error is measured here, on the other
16, and is the worst sentence's. Float16 is run both as ONNX Runtime's CPU provider runs it and node by node, since
that provider widens float16 and so hides overflows. A language model wrote the sentences.
"""

import contextlib
import io
import logging
import math
import tempfile
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from onnxruntime import quantization
from platformdirs import user_cache_path
from tokenizers import Tokenizer

from benchmarks.harness import TFDBG, Figure, process_cost
from tests.real_models import minilm
from tfdbg_cli.runtimes.onnx.files import load_model

SENTENCES = Path(__file__).with_name("sentences.txt").read_text(encoding="utf-8").splitlines()
GIVEN = 48
MOST_SECONDS = 120
T5, MINILM = "google/flan-t5-small", "Xenova/all-MiniLM-L6-v2"


def measure():
    logging.disable(logging.WARNING)
    warnings.simplefilter("ignore")
    onnxruntime.set_default_logger_severity(4)
    for comparison in (float16, int8):
        with tempfile.TemporaryDirectory() as folder:
            yield from comparison(Path(folder))


def float16(folder):
    from onnxconverter_common import auto_convert_mixed_precision
    from onnxruntime.transformers.float16 import convert_float_to_float16

    model, feeds, output = t5_encoder(), feeds_for(T5, token_types=False), folder / "out.onnx"
    judge = Judge("T5 encoder in float16", model, feeds[GIVEN:], output, true_float16=True)
    seconds = run_tfdbg("float16", model, feeds[:GIVEN], 0.01, output)
    yield from judge.figures("tfdbg", seconds, most_error=1, most_seconds=MOST_SECONDS)

    def plain():
        onnx.save(convert_float_to_float16(onnx.load(model), keep_io_types=True), output)

    def automatic():
        deadline = time.perf_counter() + MOST_SECONDS

        def is_close(expected, actual):
            if time.perf_counter() > deadline:
                raise TimeoutError(f"stopped after {MOST_SECONDS} s")
            return relative_error(expected[0], actual[0]) <= 0.01

        onnx.save(auto_convert_mixed_precision(onnx.load(model), feeds[0], is_close, keep_io_types=True), output)

    yield from judge.peer("convert_float_to_float16", plain)
    yield from judge.peer("auto_convert_mixed_precision", automatic)


def int8(folder):
    model, feeds, output = minilm(), feeds_for(MINILM, token_types=True), folder / "out.onnx"
    judge = Judge("MiniLM in int8", model, feeds[GIVEN:], output, true_float16=False)
    seconds = run_tfdbg("int8", model, feeds[:GIVEN], 0.2, output)
    yield from judge.figures("tfdbg", seconds, most_error=20, most_size=45, most_seconds=MOST_SECONDS)

    def static():
        reader, layers = Calibration(feeds[:GIVEN]), ["MatMul", "Gather"]
        quantization.quantize_static(onnx.load(model), output, reader, op_types_to_quantize=layers, per_channel=True)

    def dynamic(per_channel):
        return lambda: quantization.quantize_dynamic(onnx.load(model), output, per_channel=per_channel)

    yield from judge.peer("quantize_dynamic", dynamic(per_channel=False))
    yield from judge.peer("quantize_dynamic per channel", dynamic(per_channel=True))
    yield from judge.peer("quantize_static per channel", static)


class Calibration(quantization.CalibrationDataReader):
    def __init__(self, feeds):
        self.feeds = iter(feeds)

    def get_next(self):
        return next(self.feeds, None)


class Judge:
    """Measures the model that a tool has written to `output`."""

    def __init__(self, title, model, feeds, output, true_float16):
        self.title, self.feeds, self.output, self.true_float16 = title, feeds, output, true_float16
        session = onnxruntime.InferenceSession(model)
        self.size, self.expected = model.stat().st_size, [session.run(None, feed)[0] for feed in feeds]

    def peer(self, tool, convert):
        start = time.perf_counter()
        try:
            with contextlib.redirect_stdout(io.StringIO()):
                convert()
            yield from self.figures(tool, time.perf_counter() - start)
        except Exception as error:
            reason = " ".join(str(error).split())[:90].replace("|", "/")
            yield Figure(f"{self.title}, {tool}: no usable model ({reason})", time.perf_counter() - start, "s")

    def figures(self, tool, seconds, most_error=None, most_size=None, most_seconds=None):
        session = onnxruntime.InferenceSession(self.output)
        ways = [lambda feed: session.run(None, feed)]
        if self.true_float16:
            ways.append(load_model(self.output).in_true_float16().backend.run_values)
        pairs = zip(self.expected, self.feeds, strict=True)
        error = max(relative_error(expected, run(feed)[0]) for expected, feed in pairs for run in ways)
        size = self.output.stat().st_size / self.size
        yield Figure(f"{self.title}, {tool}: error on unseen sentences", 100 * error, "%", at_most=most_error)
        yield Figure(f"{self.title}, {tool}: size", 100 * size, "% of float32", at_most=most_size)
        yield Figure(f"{self.title}, {tool}: time", seconds, "s", at_most=most_seconds)


def relative_error(expected, actual):
    error = float(np.linalg.norm(actual - expected) / np.linalg.norm(expected))
    return math.inf if math.isnan(error) else error


def run_tfdbg(dtype, model, feeds, goal, output):
    """The wall time of the whole command."""
    folder = output.with_name("feeds")
    folder.mkdir()
    for number, feed in enumerate(feeds):
        np.savez(folder / f"{number:02}.npz", **feed)
    arguments = ["precision", dtype, model, "--feed", folder, "--max-error", goal, "-o", output]
    cost = process_cost([*TFDBG, *map(str, arguments)], repeats=1)
    assert cost.status == 0, f"tfdbg precision {dtype} exited with {cost.status}"
    return cost.seconds


def feeds_for(repository, token_types):
    tokenizer = Tokenizer.from_file(hf_hub_download(repository, "tokenizer.json"))
    tokenizer.no_padding()
    feeds = []
    for sentence in SENTENCES:
        ids = np.array([tokenizer.encode(sentence).ids])
        types = {"token_type_ids": np.zeros_like(ids)} if token_types else {}
        feeds.append({"input_ids": ids, "attention_mask": np.ones_like(ids), **types})
    return feeds


def t5_encoder():
    """It is exported once, into the user's cache."""
    path = user_cache_path("tfdbg-tests", ensure_exists=True) / "flan-t5-small-encoder.onnx"
    if path.exists():
        return path
    import torch
    from transformers import T5EncoderModel

    class Encoder(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.model = T5EncoderModel.from_pretrained(T5)

        def forward(self, input_ids, attention_mask):
            return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state

    ids, names = torch.arange(2, 18).reshape(2, 8), ["input_ids", "attention_mask"]
    exported = io.BytesIO()
    torch.onnx.export(
        Encoder().eval(),
        (ids, (ids < 16).long()),  # with some padding, so that the mask is not optimised away
        exported,
        input_names=names,
        output_names=["hidden"],
        dynamic_axes={name: {0: "batch", 1: "length"} for name in [*names, "hidden"]},
        opset_version=17,
        dynamo=False,
    )
    path.write_bytes(exported.getvalue())
    return path
