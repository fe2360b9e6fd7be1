import re

import numpy as np
import pytest

from tests.handlers.viewer import BATCH, Viewer, add, new_run
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.widths import cell_width
from tfdbg_cli.trace.model import Mark, Node

LONG = "/encoder/layer.{}/attention/output/LayerNorm/ReduceMean_1_output_0"


@pytest.fixture
def run():
    run = new_run({"x": np.ones(2)}, {"w": np.float32([np.nan, 1])})
    add(run, "/enc/a/mul", np.float32([1, 2, 3, np.inf]), ["x"], node=Node("scale", "Mul"))
    add(run, "/enc/b/relu", np.float16([0, 50]), op="Relu")
    add(run, "head/ids", np.int64([-70, 1, 2]), op="ArgMax")
    return run


def names(viewer, line):
    return [row["name"].rpartition("/")[2] for row in viewer.data(line)]


def test_statistics_cover_the_finite_values(run):
    row = Viewer(run).data("lt")[0]
    expected = {"name": "/enc/a/mul", "op": "Mul", "dtype": "float32", "shape": [4], "min": 1, "max": 3, "mean": 2}
    assert row.items() >= (expected | {"nan": 0, "inf": 1}).items()
    assert row["std"] == pytest.approx(np.std([1, 2, 3]))


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("-a", "x w mul relu ids"),
        ("-f has_inf_or_nan", "w mul"),
        ("-f has_inf_or_nan -fenn scale", "w"),
        ("-n scale", "mul"),
        ("-n /enc", "mul relu"),
        ("-t Relu|Arg", "relu ids"),
        ("-r", "ids relu mul"),
        ("-s op_type", "ids mul relu"),
        ("-s dump_size", "relu mul ids"),
        ("-s max -r", "relu mul ids"),
    ],
)
def test_filters_and_orders(run, flags, expected):
    assert names(Viewer(run), f"lt {flags}") == expected.split()


def test_a_heading_sorts_and_keeps_the_filters(run):
    viewer = Viewer(run)
    by_range = viewer.links("lt -n /enc")["range"]
    assert names(viewer, by_range) == ["relu", "mul"]
    assert names(viewer, viewer.links(by_range)["range▾"]) == ["mul", "relu"]


def test_a_folded_line_opens_to_its_tensors(run):
    viewer = Viewer(run)
    assert names(viewer, viewer.links("lt --fold first")["enc"]) == ["mul", "relu"]
    assert names(viewer, viewer.links("lt --fold full")["enc/b"]) == ["relu"]


def test_a_pattern_that_matches_only_inside_names_offers_the_search(run):
    viewer = Viewer(run)
    assert names(viewer, list(viewer.links("lt -n relu").values())[-1]) == ["relu"]


def test_unwatched_tensors_are_left_out_and_notices_shown(run):
    run.tensors[1].listed = False
    run.notice("The inputs were made up.")
    assert names(Viewer(run), "lt") == ["mul", "ids"]
    assert "The inputs were made up." in Viewer(run).text("lt")


@pytest.mark.parametrize("width", [60, 80, 120, 200])
def test_long_names_fit_and_bad_news_stays_in_view(width):
    run = new_run()
    for layer in range(6):
        add(run, LONG.format(layer), np.random.default_rng(layer).normal(size=(8, 128, 12)), op="LayerNormalization")
    add(run, LONG.format(6), np.full((8, 128, 12), np.nan))
    run.tensors[0].marks = Mark.INJECTED
    rows = Viewer(run, Screen(width, 20, True, True)).text("lt").split("\n")[-7:]
    assert max(map(cell_width, rows)) <= width
    assert all(re.search(rf"\.{layer}[/…]", row) for layer, row in enumerate(rows))
    assert "injected" in rows[0] and "NaN" in rows[-1]
    assert LONG.format(3) in Viewer(run, BATCH).text("lt")


def test_a_screenful_does_not_read_every_value():
    run, loaded = new_run(), set()
    for count in range(2000):
        tensor = add(run, f"t{count}", np.zeros(1))
        tensor.cached_value, tensor.stats, tensor.finite = None, None, True
        tensor.load = lambda tensor: loaded.add(tensor.name) or np.zeros(1)
    assert Viewer(run).output("lt").lines[-1].text.startswith("t1999")
    assert loaded == {"t1999"}
