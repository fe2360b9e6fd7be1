import re

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis.extra import numpy as npst

from tests.handlers.viewer import BATCH, FULL_SCREEN, Viewer, add, run_of
from tfdbg_cli.shell.text import Style
from tfdbg_cli.shell.widths import cell_width


def test_the_histogram_agrees_with_numpy():
    value = np.random.default_rng(0).normal(size=5000)
    data = Viewer(run_of(x=np.append(value, np.nan))).data("plot x")
    counts, edges = np.histogram(value, len(data["counts"]))
    assert data["counts"] == counts.tolist() and data["edges"] == pytest.approx(edges)


@pytest.mark.parametrize("screen", [FULL_SCREEN, BATCH])
@pytest.mark.parametrize(("bad", "letter"), [(np.nan, "N"), (np.inf, "I"), (-np.inf, "i")])
def test_one_bad_element_in_a_million_is_marked_where_it_is(screen, bad, letter):
    value = np.random.default_rng(0).normal(size=(1000, 1000)).astype(np.float32)
    value[-1, -1] = bad
    rows = re.findall(r"^ *\[\d+,0\] (.*)$", Viewer(run_of(x=value), screen).text("plot x"), re.MULTILINE)
    assert rows[-1].endswith(letter) and "".join(rows).count(letter) == 1


def test_the_heat_map_reads_without_colour():
    text = Viewer(run_of(x=np.eye(3)), BATCH).text("plot x")
    assert "[0,0] ████········\n[1,0] ····████····\n[2,0] ········████" in text


@settings(derandomize=True, deadline=None, database=None, max_examples=100)
@given(
    npst.arrays(
        npst.floating_dtypes(endianness="=") | npst.integer_dtypes(endianness="="),
        npst.array_shapes(min_dims=0, max_side=40),
    )
)
def test_any_numbers_can_be_plotted_within_the_screen(value):
    viewer = Viewer(run_of(x=value))
    assert max(map(cell_width, viewer.text("plot x").split("\n"))) <= FULL_SCREEN.width
    assert sum(viewer.data("plot x")["counts"]) == np.isfinite(value).sum()


def test_hexdump_shows_a_window_of_bytes_and_marks_bad_elements():
    value = np.float16([[1, np.nan], [2, 3]]).T
    viewer = Viewer(run_of(x=value))
    assert viewer.data("x x -s 1 -n 5") == value.tobytes()[1:6].hex()
    assert viewer.styled("x x", Style.ERROR)[-2:] == ["00", "7e"]
    assert "has 8 bytes" in viewer.error("x x -s 9")


@pytest.mark.parametrize(
    ("expression", "expected"),
    [
        ("`a` + `b c/d:0`", [11, 22, 33]),
        ("`a` > 1", [False, True, True]),
        ("-`a`[-1]", -3),
        ("`a[1:]`.sum()", 5),
        ("`make_a:0[0]`", [1, 2, 3]),
        ('"np.square(`a`)"', [1, 4, 9]),
        ("[x * `a`[1] for x in (1, inf)]", [2, "inf"]),
        ("`a`.dtype", "dtype('int64')"),
    ],
)
def test_eval(expression, expected):
    run = run_of(a=np.array([1, 2, 3]))
    add(run, "b c/d:0", np.array([10, 20, 30]))
    assert Viewer(run).data(f"ev {expression}")["values"] == expected


def test_eval_cannot_change_a_value_or_end_the_program():
    viewer = Viewer(run_of(a=np.ones(2), items=[np.ones(2)]))
    assert "read-only" in viewer.error("ev `a`.fill(0)") and "read-only" in viewer.error("ev `items`[0].fill(0)")
    assert "SystemExit" in viewer.error("ev __import__('sys').exit()")
    assert "backticks: `a`" in viewer.error("ev a + 1") and "not closed" in viewer.error("ev `a + 1")
    assert viewer.data("pt a")["values"] == [1, 1]
