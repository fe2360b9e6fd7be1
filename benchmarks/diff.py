"""`diff` and `repro` beside Polygraphy, how often a planted change is named, and `precision` on a real overflow."""

import json
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import numpy_helper

from benchmarks.harness import TFDBG, Figure, process_cost
from tests import real_models
from tests.analysis.diff import changes, conversion, torch_models
from tests.support import Collector
from tfdbg_cli.app.diff.comparison import diff
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.onnx.files import open_model

_CHANGES = 60
# With torch installed, Polygraphy imports it, which would flatter tfdbg by some seconds.
_POLYGRAPHY = (
    sys.executable,
    "-c",
    "import sys, runpy; sys.modules['torch'] = None; sys.argv.pop(0); runpy.run_path(sys.argv[0], run_name='__main__')",
    shutil.which("polygraphy", path=Path(sys.executable).parent) or "polygraphy",
)


def measure() -> Iterator[Figure]:
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        _write_feeds(folder)
        yield from int8_speed(folder)
        yield from repro_speed(folder)
        yield from float16_overflow(folder)
        yield from hit_rates(folder)


def _write_feeds(folder: Path) -> None:
    from polygraphy.json import save_json

    feed = real_models.minilm_feed()
    np.savez(folder / "feed.npz", **feed)
    save_json([feed], str(folder / "feed.json"))


def _seconds(command: Sequence[Any], status: int, repeats: int = 1) -> float:
    cost = process_cost([str(word) for word in command], repeats)
    if cost.status != status:
        raise RuntimeError(f"{command} ended with status {cost.status}, not {status}.")
    return cost.seconds


def _installed(folder: Path) -> list[str]:
    """tfdbg with cached bytecode, as its peer has from pip. The first run fills the cache."""
    return [TFDBG[0], "-E", "-X", f"pycache_prefix={folder / 'bytecode'}", *TFDBG[1:]]


def int8_speed(folder: Path) -> Iterator[Figure]:
    models = real_models.minilm(), real_models.minilm_int8()
    every_tensor = ["--onnxrt", "--onnx-outputs", "mark", "all", "--load-inputs", folder / "feed.json"]
    peer = _seconds([*_POLYGRAPHY, "run", models[0], *every_tensor, "--save-outputs", folder / "outputs.json"], 0)
    peer += _seconds([*_POLYGRAPHY, "run", models[1], *every_tensor, "--load-outputs", folder / "outputs.json"], 1)
    ours = _seconds([*_installed(folder), "diff", *models, "--feed", folder / "feed.npz"], 1, repeats=3)
    yield Figure("diff, MiniLM against its int8 twin", peer / ours, "x faster than Polygraphy", at_least=5)


def repro_speed(folder: Path) -> Iterator[Figure]:
    model = onnx.load(real_models.minilm())
    node = next(node for node in model.graph.node if node.name.endswith("layer.3/intermediate/dense/MatMul"))
    weight = next(tensor for tensor in model.graph.initializer if tensor.name == node.input[1])
    value = numpy_helper.to_array(weight).copy()
    value[5, 7] = np.nan
    weight.CopyFrom(numpy_helper.from_array(value, weight.name))
    onnx.save(model, folder / "planted.onnx")
    reduce = ["debug", "reduce", folder / "planted.onnx", "-o", folder / "reduced.onnx", "--mode", "bisect"]
    scratch = ["--iter-artifact", folder / "trial.onnx", "--save-debug-replay", folder / "replay.json"]
    check = ["--check", *_POLYGRAPHY, "run", folder / "trial.onnx", "--onnxrt", "--validate"]
    peer = _seconds([*_POLYGRAPHY, *reduce, *scratch, "--load-inputs", folder / "feed.json", *check], 0)
    target = [folder / "planted.onnx", "--feed", folder / "feed.npz"]
    ours = min(
        _seconds([*_installed(folder), *target, "-x", "run", "-x", f"repro {folder / name}"], 0) for name in "abc"
    )
    if subprocess.run([sys.executable, folder / "a" / "repro.py"], capture_output=True).returncode != 1:
        raise RuntimeError("What repro wrote does not show the NaN.")
    yield Figure("repro, a NaN planted in MiniLM", peer / ours, "x faster than polygraphy debug reduce", at_least=10)


def float16_overflow(folder: Path) -> Iterator[Figure]:
    """The converted models run on the onnx package's evaluator, whose float16 is real."""
    import torch
    from transformers import AutoTokenizer, T5EncoderModel

    class Encoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.model = T5EncoderModel.from_pretrained("google/flan-t5-small", attn_implementation="eager")

        def forward(self, input_ids: Any) -> Any:
            return self.model(input_ids).last_hidden_state

    prompt = "Translate English to German: The house is wonderful."
    ids = AutoTokenizer.from_pretrained("google/flan-t5-small")(prompt, return_tensors="pt").input_ids
    model, feed = torch_models.exported(Encoder().eval(), ids), {"input_ids": ids.numpy()}
    onnx.save(model, folder / "t5.onnx")
    np.savez(folder / "t5.npz", **feed)
    commands = ["-x", "run", "-x", f"precision float16 {folder / 'keep.json'}"]
    _seconds([*TFDBG, folder / "t5.onnx", "--feed", folder / "t5.npz", *commands], 0)
    keep = json.loads((folder / "keep.json").read_text())
    without, with_list = (conversion.float16_error(model, feed, nodes) for nodes in ([], keep))
    yield Figure("flan-t5-small's encoder in float16, no list", 100 * without, "% error", at_least=10)
    yield Figure("flan-t5-small's encoder in float16, with precision's list", 100 * with_list, "% error", at_most=1)
    yield Figure("flan-t5-small's encoder, nodes kept in float32", 100 * len(keep) / len(model.graph.node), "%")


def hit_rates(folder: Path) -> Iterator[Figure]:
    feed, collector = real_models.minilm_feed(length=16), Collector()
    np.savez(folder / "short.npz", **feed)
    open_model(real_models.minilm(), [str(folder / "short.npz")], []).call(collector)
    hidden = changes.scrambled(onnx.load(real_models.minilm()), np.random.default_rng(0))
    rate = _hit_rate(collector.runs[0], hidden, tuple(feed.values()))
    yield Figure("diff, one change in MiniLM with every name scrambled", rate, "% named", at_least=95)
    for build in (torch_models.transformer, torch_models.convolutional, torch_models.fused):
        module, x = build()
        rate = _hit_rate(module, torch_models.exported(module, x), x)
        least = 80 if build is torch_models.fused else 95  # inside a fused op, no tensor has a partner
        yield Figure(f"diff, one change in the export of a {build.__name__} module", rate, "% named", at_least=least)


def _hit_rate(reference: Any, model: onnx.ModelProto, feed: Any) -> float:
    """Among the changes that load, and that alter the results by more than rounding."""
    if diff(reference, model, feed).verdict != "same":
        raise RuntimeError("The unchanged model was said to diverge.")
    named = []
    for seed in range(_CHANGES):
        changed, node, _ = changes.changed(model, np.random.default_rng(seed))
        with suppress(BadInput):
            found = diff(reference, changed, feed)
            if found.verdict != "same" or found.json["results"][0]["relative"] > 2e-5:
                named.append(bool(found.origin and found.origin["node"] == node))
    return 100 * sum(named) / len(named)
