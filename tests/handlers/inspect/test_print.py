import re

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as npst
from numpy.testing import assert_allclose, assert_array_equal

from tests.handlers.viewer import BATCH, Viewer, add, new_run, run_of, text_of
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.shell.text import Style
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.model import Mark, Node

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=100)
SHAPE = (3, 4, 5)
CUBE = np.arange(60).reshape(SHAPE)
NUMBERS = [
    *(np.float16, np.float32, np.float64, np.complex64, np.complex128, np.int8, np.uint64, np.bool_),
    *(ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn, ml_dtypes.int4),
]


def spelt(part):
    if isinstance(part, slice):
        return ":".join("" if bound is None else str(bound) for bound in (part.start, part.stop, part.step))
    return "..." if part is ... else str(part.tolist() if isinstance(part, np.ndarray) else part)


def rows_on_screen(text):
    """Each line's label, and the words after it."""
    rows = re.findall(r"^\[([\d,]+)\] +(.*)$", text, re.MULTILINE)
    return [(tuple(map(int, label.split(","))), rest.split()) for label, rest in rows]


@seeded
@given(npst.basic_indices(SHAPE, allow_newaxis=True) | npst.integer_array_indices(SHAPE), st.sampled_from([",", " , "]))
def test_a_slice_gives_what_numpy_gives(index, comma):
    parts = index if isinstance(index, tuple) else (index,)
    data = Viewer(run_of(x=CUBE)).data(f"pt x[{comma.join(map(spelt, parts)) or '()'}]")
    assert (data["values"], data["shape"]) == (CUBE[index].tolist(), list(CUBE[index].shape))


@seeded
@given(st.text("0123456789-:,.[]() NoneTru*+_'e", max_size=12))
def test_any_text_in_brackets_is_a_slice_or_one_clear_error(inside):
    output = Viewer(run_of(x=CUBE)).shell.execute(f"pt x[{inside}]", BATCH)
    assert output.ok or len(output.lines) <= 2, text_of(output)


def test_a_slice_is_not_evaluated(tmp_path):
    assert "is not a slice" in Viewer(run_of(x=CUBE)).error(f"pt x[open('{tmp_path}/made', 'w')]")
    assert not list(tmp_path.iterdir())


@seeded
@given(npst.array_shapes(min_dims=1, max_dims=4, max_side=9), st.integers(20, 200), st.data())
def test_every_element_is_shown_once_after_its_label_and_can_be_jumped_to(shape, width, data):
    value = np.arange(np.prod(shape)).reshape(shape)
    output = Viewer(run_of(x=value), Screen(width, 20, True, True)).output("pt x -a")
    rows = rows_on_screen(text_of(output))
    assert [int(word) for _, words in rows for word in words] == list(range(value.size))
    assert all(value[label] == int(words[0]) for label, words in rows)
    index = data.draw(st.tuples(*(st.integers(-side, side - 1) for side in shape)))
    line = output.lines[output.locate(index)].text
    assert str(value[index]) in line.split() and len(line) <= width


@seeded
@given(st.sampled_from([np.float32, np.float64]).flatmap(lambda dtype: npst.arrays(dtype, st.integers(1, 40))))
def test_no_float_is_misstated(value):
    words = [word for _, row in rows_on_screen(Viewer(run_of(x=value)).text("pt x")) for word in row]
    shown = np.array(words, float)
    ordinary = ~(np.abs(value.astype(float)) > 1e308)
    assert_allclose(shown[ordinary], value[ordinary].astype(float), rtol=0.06)


def test_a_few_elements_get_every_digit():
    value = np.float32([1 / 3, 16777215, 1e-30])
    ((_, words),) = rows_on_screen(Viewer(run_of(x=value)).text("pt x"))
    assert_array_equal(np.float32(words), value)


@pytest.mark.parametrize("shape", [(5000,), (1, 5000), (5000, 1), (70, 70), (9, 9, 9, 9), (2,) * 12])
def test_a_large_tensor_is_elided_but_keeps_its_ends(shape):
    value = np.arange(np.prod(shape)).reshape(shape)
    viewer = Viewer(run_of(x=value))
    rows = rows_on_screen(viewer.text("pt x"))
    assert len(rows) < 70 and all(value[label] == int(words[0]) for label, words in rows)
    assert viewer.data("pt x")["values"] is None
    assert_array_equal(viewer.values(viewer.links("pt x")[f"[show all {value.size:,}]"]), value)


def test_a_huge_tensor_is_paged_without_being_read():
    run = run_of(x=np.float32(1.5))
    run.tensors[0].cached_value = np.broadcast_to(np.float32(1.5), (10**6, 10**6))
    output = Viewer(run).output("pt x -a")
    assert output.lines[output.locate((999_999, 0))].text.split()[:2] == ["[999999,0]", "1.5"]


@pytest.mark.parametrize("dtype", NUMBERS)
@pytest.mark.parametrize("shape", [(), (0, 3), (4, 6)])
def test_every_dtype_and_rank_goes_through_every_command(dtype, shape, tmp_path):
    value = (np.arange(np.prod(shape, dtype=int)) % 2).reshape(shape).astype(dtype)
    viewer = Viewer(run_of(x=value))
    for line in ("lt", "pt x -s -r [0,1]", "plot x", "ev `x`", "ni x -d", "lo x"):
        assert viewer.text(line)
    assert viewer.data("x x -a") == value.tobytes().hex()
    assert viewer.data("pt x -r [1,1]")["highlighted"] == value.size // 2
    viewer.text(f"pt x -w {tmp_path}/x.npy")
    assert np.load(tmp_path / "x.npy").astype(dtype).tobytes() == value.tobytes()


def test_strings_sequences_and_nothing(tmp_path):
    words = np.array([["a b", "ü\n"], ["", "\x1b[2J"]], object)
    viewer = Viewer(run_of(words=words, items=[np.eye(2), np.arange(3)], maps=[{"cat": 0.5}], nothing=None))
    assert r"'ü\n'" in viewer.text("pt words") and viewer.data("pt words")["values"] == words.tolist()
    assert viewer.data("pt items")["values"] == [[[1, 0], [0, 1]], [0, 1, 2]]
    assert viewer.data("pt items[1][-2:]")["values"] == [1, 2]
    assert viewer.data(viewer.links("pt items")["item 0"])["shape"] == [2, 2]
    assert "'cat': 0.5" in viewer.text("pt maps") and "None" in viewer.text("pt nothing")
    assert bytes.fromhex(viewer.data("x words[0]")) == "a b\0ü\n".encode()
    assert "string" in viewer.error("plot words") and "Pick an item" in viewer.error("plot items")
    viewer.text(f"pt words -w {tmp_path}/words.npy")
    viewer.text(f"pt items -w {tmp_path}/items.npz")
    assert np.load(tmp_path / "words.npy").tolist() == words.tolist()
    assert_array_equal(np.load(tmp_path / "items.npz")["arr_1"], [0, 1, 2])
    assert "pickle" in viewer.error(f"pt maps -w {tmp_path}/words.npy")
    assert np.load(tmp_path / "words.npy").shape == (2, 2)


def test_summary_and_highlights():
    viewer = Viewer(run_of(x=np.float32([np.nan, -np.inf, -2, 0, 0, 0.1, 4, np.inf, np.inf])))
    data = viewer.data("pt x -s")
    assert data["summary"] == {"nan": 1, "-inf": 1, "negative": 1, "zero": 2, "positive": 2, "+inf": 2, "total": 9}
    assert (data["min"], data["max"], data["values"][:2]) == (-2, 4, ["nan", "-inf"])
    assert viewer.styled("pt x -r [[-inf, -1], [0.05, 0.1]]", Style.HIGHLIGHT) == ["-inf", "-2.0", "0.1"]
    assert "nan" in viewer.styled("pt x", Style.ERROR)
    assert "low to high" in viewer.error("pt x -r [2,1]")


def test_the_first_bad_element_is_a_click_away():
    value = np.zeros((500, 40), np.float32)
    value[321, 7] = np.nan
    viewer = Viewer(run_of(x=value))
    output = viewer.output(viewer.links("pt x")["[321,7]"])
    assert any("nan" in line.text for line in output.lines[output.scroll_to :][:20])


def test_feeds():
    viewer = Viewer(new_run({"my input:0": CUBE}), BATCH)
    assert viewer.text("pf my input:0").startswith("my input:0 (feed)")
    assert viewer.data("pf 'my input:0'[-1, 0, :2]")["values"] == [40, 41]
    assert 'No feed "my inpt:0" in run #1. Did you mean my input:0?' in viewer.error("pf 'my inpt:0'")
    assert "is empty" in Viewer(new_run()).error("pf x")


def test_iterations_versions_and_earlier_runs_can_be_named():
    earlier, run, node = new_run(), new_run(weights={"w": np.array(10)}, number=2), Node("step", "Add")
    add(earlier, "s", -1)
    for count in range(3):
        add(run, "s", count, node=node, iteration=(count,))
    add(run, "w", 11, ["w"], version=1)
    viewer = Viewer(run, earlier=[earlier])
    names = ["s", "s@1", "s -n 0", "step", "step:0@1", "s@run1", "w", "w#0"]
    assert [viewer.data(f"pt {name}")["values"] for name in names] == [2, 1, 0, 2, 1, -1, 11, 10]
    links = viewer.links("lt -a")
    assert [viewer.data(links[name])["values"] for name in ("w", "s@0", "s@2", "w#1")] == [10, 0, 2, 11]
    assert "from 0 to 2" in viewer.error("pt s -n 3") and "no value at @7" in viewer.error("pt s@7")


def test_links_to_an_earlier_runs_feed_stay_in_that_run():
    earlier, run = new_run({"x": np.array([1, 2])}), new_run({"x": np.array([3, 4])}, number=2)
    viewer = Viewer(run, earlier=[earlier])
    assert "in run #1" in viewer.text("pt x@run1")
    assert viewer.data(viewer.links("pt x@run1")["[summary]"])["values"] == [1, 2]


def test_a_dropped_value_says_so_and_shows_what_is_known():
    run = run_of(x=np.arange(5.0))
    run.tensors[0].cached_value, run.tensors[0].marks = None, Mark.STALE
    assert re.search(r"not kept.*stale.*0 … 4", Viewer(run).error("pt x"), re.DOTALL)


def test_errors_name_the_way_on():
    viewer = Viewer(run_of(logits=CUBE))
    assert 'No tensor "logit" in run #1. Did you mean logits?' in viewer.error("pt logit")
    assert "of shape [3,4,5]" in viewer.error("pt logits[3]")
    assert "Cannot write" in viewer.error("pt logits -w /no/such/folder/x.npy")


@settings(seeded, max_examples=40)
@given(st.text("ab/:0 []'\"`\\>-#@$\n\x1b\u202e中", min_size=1, max_size=10))
def test_a_name_stays_text_and_its_links_lead_only_to_it(name):
    run = new_run({"feed": np.zeros(1)})
    add(run, name, np.array([4.0, 2.0]), ["feed"], node=Node(name + "/node", "Op"))
    viewer = Viewer(run)
    assert viewer.data(f"pt {quote(name)}[1]")["values"] == 2
    for line in ("lt", "lt --fold full", f"pt {quote(name)}", f"ni {quote(name)}", "lo feed"):
        assert all(row.isprintable() for row in viewer.text(line).split("\n"))
        for command in viewer.links(line).values():
            assert viewer.text(command)
    assert (
        viewer.data(next(command for command in viewer.links("lt").values() if command.startswith("pt")))["name"]
        == name
    )
