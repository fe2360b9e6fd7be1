"""A .safetensors checkpoint, opened as weights alone."""

import json
import tracemalloc

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tfdbg_cli import TfdbgError, diff
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.trace import checkpoints
from tfdbg_cli.trace.checkpoints import open_checkpoint


@pytest.fixture(autouse=True)
def small_pieces(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(checkpoints, "_PIECE", 1000)


def weights(dtype=np.float32):
    rng = np.random.default_rng(0)
    found = {f"layer.{number}.weight": rng.normal(number, 1, (70, 50)).astype(dtype) for number in (1, 2, 10)}
    return found | {
        "steps": np.array(7),
        "empty": np.zeros((0, 3), dtype),
        "mask": np.triu(np.full((4, 4), -np.inf), 1),
    }


def save_shards(folder, tensors):
    folder.mkdir()
    shard_of = {name: f"model-{index % 2 + 1:05d}-of-00002.safetensors" for index, name in enumerate(tensors)}
    for shard in set(shard_of.values()):
        save_file({name: value for name, value in tensors.items() if shard_of[name] == shard}, folder / shard)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shard_of}))


@pytest.mark.parametrize("dtype", [np.float32, np.float16, ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn])
def test_values_and_statistics_are_numpys(dtype, tmp_path):
    tensors = weights(dtype)
    tensors["layer.2.weight"][[33, 60], 4] = np.nan
    save_shards(tmp_path / "shards", tensors)
    run = open_checkpoint(tmp_path / "shards")
    assert [weight.name for weight in run.results][1:4] == ["layer.1.weight", "layer.2.weight", "layer.10.weight"]
    for weight in run.results:
        assert weight.value().tobytes() == tensors[weight.name].tobytes()
    stats, numbers = run.named("layer.2.weight")[0].statistics(), tensors["layer.2.weight"].astype(float)
    wanted = [measure(numbers) for measure in (np.nanmin, np.nanmax, np.nanmean, np.nanstd)]
    assert [stats.min, stats.max, stats.mean, stats.std] == pytest.approx(wanted)
    assert (stats.nan, stats.first_nonfinite) == (2, 33 * 50 + 4)


@pytest.mark.parametrize("target", ["whole.safetensors", "shards", "shards/model.safetensors.index.json"])
def test_check_finds_a_nan_and_the_prompt_shows_the_weights(target, tmp_path, capsys):
    tensors = weights(ml_dtypes.bfloat16)
    tensors["layer.10.weight"][69, 3] = np.nan
    save_file(tensors, "whole.safetensors")
    save_shards(tmp_path / "shards", tensors)
    assert main(["check", target]) == 1
    assert "NaN came from the weight layer.10.weight" in (text := capsys.readouterr().out) and "[69,3]" in text
    assert main(["check", target, "--ignore", "layer.10.*"]) == 0
    commands = ["lt", "lt -f has_inf_or_nan", "pt steps", "plot layer.1.weight", "why"]
    assert main([target, *(word for command in commands for word in ("-x", command))]) == 0
    assert "6 tensors" in capsys.readouterr().out


def test_diff_lists_what_is_missing_extra_reshaped_and_changed(tmp_path):
    before = weights() | {"old": np.ones(2)}
    after = weights() | {"new": np.ones(2), "layer.1.weight": before["layer.1.weight"].reshape(50, 70)}
    after["layer.2.weight"][61, 7] += 1e-3
    save_file(before, "a.safetensors")
    save_shards(tmp_path / "b", after)
    found = diff("a.safetensors", "b")
    wanted = {"missing": ["old"], "extra": ["new"], "reshaped": ["layer.1.weight"], "changed": ["layer.2.weight"]}
    assert (found.verdict, found.json["weights"]) == ("diverge", wanted)
    assert all(name in found.text for [name] in wanted.values())
    changed = next(pair for pair in found.json["results"] if pair["A"] == "layer.2.weight")
    assert changed["index"] == [61, 7]
    assert changed["relative"] == pytest.approx(1e-3 / np.linalg.norm(before["layer.2.weight"]), rel=0.01)
    assert not diff("a.safetensors", "b", atol=0.01).json["weights"]["changed"]
    assert main(["diff", "a.safetensors", "b", "-x", "diff -t layer.2.weight", "-x", "diff -l", "-x", "lt"]) == 1


def test_a_conversion_may_differ_by_its_rounding_and_no_more():
    save_file(weights(), "wide.safetensors")
    narrow = weights(ml_dtypes.bfloat16)
    save_file(narrow, "narrow.safetensors")
    assert diff("wide.safetensors", "narrow.safetensors").verdict == "same"
    save_file(
        narrow | {"layer.1.weight": (weights()["layer.1.weight"] * 1.01).astype(ml_dtypes.bfloat16)}, "off.safetensors"
    )
    assert diff("wide.safetensors", "off.safetensors").json["weights"]["changed"] == ["layer.1.weight"]


def test_no_weight_is_ever_in_memory_whole(monkeypatch):
    monkeypatch.setattr(checkpoints, "_PIECE", 20_000)
    save_file({"w": np.ones(2_000_000, ml_dtypes.bfloat16)}, "a.safetensors")
    save_file({"w": np.full(2_000_000, np.nan, ml_dtypes.bfloat16)}, "b.safetensors")
    for _ in range(2):  # the first pass imports modules
        tracemalloc.stop()
        tracemalloc.start()
        assert main(["check", "b.safetensors"]) == main(["diff", "a.safetensors", "b.safetensors"]) == 1
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 2_000_000


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda shard, index: shard.unlink(), "00002.safetensors, which is missing"),
        (lambda shard, index: (shard.unlink(), index.unlink()), "only 1 of the 2 shards"),
        (lambda shard, index: shard.write_bytes(shard.read_bytes()[:-9]), "00002.safetensors cannot be read"),
        (lambda shard, index: shard.write_text("version https://git-lfs.github.com/spec/v1"), "Git LFS pointer"),
        (lambda shard, index: save_file({"other": np.ones(1)}, shard), "No shard of shards holds"),
        (lambda shard, index: index.write_text("[]"), "not the index"),
        (lambda shard, index: index.write_text('{"weight_map": {"w": "../w.safetensors"}}'), "outside its folder"),
    ],
)
def test_a_damaged_checkpoint_is_refused(damage, message, tmp_path):
    save_shards(folder := tmp_path / "shards", weights())
    damage(folder / "model-00002-of-00002.safetensors", folder / "model.safetensors.index.json")
    with pytest.raises(TfdbgError, match=message):
        diff("shards", "shards")
