"""Folders and globs after --feed."""

import glob
import random

import numpy as np
import pytest
from onnx import numpy_helper

from tests.onnx_models import build, floats, node
from tfdbg_cli.app.cli.expanded_globs import with_globs_joined
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.runtimes.feed_sets import open_feeds
from tfdbg_cli.runtimes.onnx.files import load_model

NUMBERS = [1, 2, 10]
DATA = "set/test_data_set_{}"


@pytest.fixture(scope="module")
def model():
    return load_model(build([node("Sub", "minus", ["a", "b"])], {"a": floats([0]), "b": floats([0])}).proto)


@pytest.fixture(autouse=True)
def in_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write(folder, name, **tensors):
    path = folder / name
    path.parent.mkdir(parents=True, exist_ok=True)
    values = {key: floats([number]) for key, number in tensors.items()}
    if path.suffix == ".npz":
        np.savez(path, **values)
    elif path.suffix == ".npy":
        np.save(path, *values.values())
    else:
        [(key, value)] = values.items()
        path.write_bytes(numpy_helper.from_array(value, key.strip("_")).SerializeToString())


def numbers_in(feeds):
    return [(feed.values["a"].item(), feed.values["b"].item()) for feed in feeds]


# For each way to keep a set: the files of feed number N, with the tensors in each, and the words after tfdbg.
# A tensor in capitals is saved with no name.
LAYOUTS = {
    "folder": ({"set/s{}.npz": "ab"}, ["--feed", "set"]),
    "glob": ({"set/s{}.npz": "ab"}, ["--feed", "set/*.npz"]),
    "deep glob": ({"set/{}/feed.npz": "ab"}, ["--feed", "set/**"]),
    "expanded glob": ({"set/s{}.npz": "ab"}, ["--feed", "EXPAND set/*"]),
    "named folders": ({"set/x{}.npy": "a", "other/y{}.npy": "b"}, ["--feed", "a=set", "--feed", "b=other/"]),
    "named globs": ({"set/x{}.npy": "a", "set/y{}.npy": "b"}, ["--feed", "a=set/x*", "--feed", "b=set/y*"]),
    "folder for each input": ({"set/a/{}.npy": "a", "set/b/{}.npy": "b"}, ["--feed", "set"]),
    "folder for each feed": ({"set/{}/a.npy": "a", "set/{}/b.npy": "b"}, ["--feed", "set"]),
    "expanded folders": ({"set/{}/a.npy": "a", "set/{}/b.npy": "b"}, ["--feed", "EXPAND set/*"]),
    "test data by position": (
        {f"{DATA}/input_0.pb": "A", f"{DATA}/input_1.pb": "B", f"{DATA}/output_0.pb": "A"},
        ["--feed", "set"],
    ),
    "test data by name": ({f"{DATA}/input_0.pb": "b", f"{DATA}/input_1.pb": "a"}, ["--feed", "set"]),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_gives_the_same_feeds_in_natural_order(layout, model, tmp_path):
    files, words = LAYOUTS[layout]
    for number in random.Random(0).sample(NUMBERS, len(NUMBERS)):
        held_as = {"a": ("a", number), "b": ("b", -number), "A": ("_", number), "B": ("_", -number)}
        for name, held in files.items():
            write(tmp_path, name.format(number), **dict(held_as[key] for key in held))
    for stray in (".DS_Store", "._s1.npz", "README.md"):
        (tmp_path / "set" / stray).write_text("not a tensor")
    words = [one for word in words for one in (sorted(glob.glob(word[7:])) if word.startswith("EXPAND") else [word])]
    feeds = open_feeds(model, with_globs_joined(words)[1::2])
    assert numbers_in(feeds) == numbers_in(feeds) == [(number, -number) for number in NUMBERS]
    assert numbers_in(feeds[1:]) == numbers_in(feeds.subset([1, 2])) == [(2, -2), (10, -10)]
    assert "10" in feeds[-1].name


def test_files_named_after_the_inputs_are_one_feed(model, tmp_path):
    write(tmp_path, "set/a.npy", a=1)
    write(tmp_path, "set/b.npy", b=2)
    assert numbers_in(open_feeds(model, ["set"])) == numbers_in(open_feeds(model, ["set/*"])) == [(1, 2)]


def test_a_single_file_is_part_of_every_feed(model, tmp_path):
    write(tmp_path, "same[0].npy", b=7)
    for number in NUMBERS:
        write(tmp_path, f"lr=0.1/{number}.npy", a=number)
    assert numbers_in(open_feeds(model, ["lr=0.1", "b=same[0].npy"])) == [(1, 7), (2, 7), (10, 7)]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["empty"], "no tensor file in empty"),
        (["none/*.npz"], "No file matches none"),
        (["cut"], r"cut/2.npz cannot be read"),
        (["partial"], r'partial/2.npz has no "b", which partial/1.npz has'),
        (["a=two", "b=three"], "2 files for a, but 3 for b"),
        (["a=two", "b=three/[13].npy"], "two/2.npy would be paired with three/3.npy"),
    ],
)
def test_a_bad_set_is_refused_before_any_run(arguments, message, model, tmp_path):
    (tmp_path / "empty").mkdir()
    for name in ("cut/1.npz", "partial/1.npz"):
        write(tmp_path, name, a=1, b=1)
    (tmp_path / "cut/2.npz").write_bytes((tmp_path / "cut/1.npz").read_bytes()[:50])
    for name in ("partial/2.npz", "two/1.npy", "two/2.npy", "three/1.npy", "three/2.npy", "three/3.npy"):
        write(tmp_path, name, a=1)
    with pytest.raises(BadInput, match=message):
        open_feeds(model, arguments)


def test_a_target_after_the_feeds_stays_a_target(tmp_path):
    for name in ("1.npy", "2.npy"):
        write(tmp_path, name, a=1)
    for name in ("model.onnx", "model", "train.py", "runs/recording.pb"):
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).touch()
    for target in ("model.onnx", "train.py", "runs"):
        assert with_globs_joined(["--feed", "1.npy", "2.npy", target])[2:] == [target]
    for words in (["--feed", "1.npy", "model"], ["train.py", "--feed", "1.npy", "2.npy"]):
        assert with_globs_joined(words) == words
