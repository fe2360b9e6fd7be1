"""What `--report` and `report` write, read as text. `test_browser.py` opens the pages."""

import re
from html.parser import HTMLParser
from importlib.util import find_spec

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays

from tests.app.scripts import training_script
from tests.handlers.report.programs import HOSTILE, SECRET, changed_pair, faulty_model, tfdbg
from tests.handlers.viewer import add, new_run
from tests.onnx_models import build, dense, floats, node
from tfdbg_cli.analysis.diff.comparison import Side
from tfdbg_cli.analysis.diff.search import compare
from tfdbg_cli.handlers.report.charts import line_chart
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.html import fragment, page
from tfdbg_cli.trace.model import Tensor

needs_torch = pytest.mark.skipif(not find_spec("torch"), reason="torch is not installed")
pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")

SQRT_AT_STEP_6 = """
    for number in range(1, 9):
        optimizer.zero_grad()
        shifted = model(torch.randn(2, 4)) + (9 if number < 6 else -9)
        shifted.sqrt().sum().backward()  # the guilty line
        optimizer.step()
"""


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.html, self.text, self.tags = path.read_text(encoding="utf-8"), "", []
        self.feed(self.html)

    def handle_starttag(self, tag, attributes):
        self.tags.append(tag)

    def handle_data(self, data):
        if self.lasttag not in ("style", "script"):
            self.text += data


def test_check_writes_the_cause_the_path_and_the_operands(tmp_path):
    assert tfdbg("check", "--report", tmp_path / "new" / "r.html", *faulty_model().save(tmp_path)) == 1
    written = Page(tmp_path / "new" / "r.html")
    assert "NaN was born at root" in written.text and "square root of a negative number, -7.25" in written.text
    assert re.search(r"root_out.*turn_out.*Operands", written.text, re.DOTALL)
    assert "Heat map of x" in written.html and "Histogram of root_out" in written.html
    assert not re.search(r"https?:|url\(|@import|\bsrc=", written.html)


def test_a_healthy_model_gets_a_page_too(tmp_path):
    assert tfdbg("check", "--report", tmp_path / "r.html", *dense().save(tmp_path)) == 0
    assert "No NaN or accidental Inf" in Page(tmp_path / "r.html").text


@pytest.mark.parametrize("form", ["check", "diff"])
def test_names_stay_text(form, tmp_path):
    targets = faulty_model(HOSTILE).save(tmp_path) if form == "check" else changed_pair(tmp_path, HOSTILE)
    assert tfdbg(form, "--report", tmp_path / "r.html", *targets) == 1
    written = Page(tmp_path / "r.html")
    assert HOSTILE in written.text
    assert written.tags.count("script") == 1 and "img" not in written.tags


@pytest.mark.parametrize("form", ["check", "diff"])
def test_no_values_leaves_out_every_element(form, tmp_path):
    targets = faulty_model().save(tmp_path) if form == "check" else changed_pair(tmp_path)
    tfdbg(form, "--report", tmp_path / "all.html", *targets)
    tfdbg(form, "--report", tmp_path / "r.html", "--no-values", *targets)
    written = Page(tmp_path / "r.html")
    assert str(SECRET) in Page(tmp_path / "all.html").text
    assert str(SECRET) not in written.text and "Heat map" not in written.html and "Histogram" not in written.html
    assert "leaves out tensors' values" in written.text


def test_an_exceptions_message_is_left_out_since_it_quotes_values(tmp_path):
    model = build([node("Gather", "pick", ["table", "x"])], {"x": np.array([31337])}, {"table": floats([1, 2])})
    assert tfdbg("check", "--report", tmp_path / "r.html", "--no-values", *model.save(tmp_path)) == 1
    written = Page(tmp_path / "r.html")
    assert "pick" in written.text and "31337" not in written.html and "31,337" not in written.html


@pytest.mark.parametrize(
    ("text", "shown"),
    [
        ("log of -1.5e-3, and 65,504.", "log of …, and …."),
        ("float16 in layer.3/fc_2 at step 1,200 of rank 3", "float16 in layer.3/fc_2 at step 1,200 of rank 3"),
        ("0.weight is [4,7] at train.py:21", "0.weight is […,…] at train.py:21"),
    ],
)
def test_numbers_are_hidden_but_not_names_or_counts(text, shown):
    assert Disclosure(values=False).prose(text) == shown


@needs_torch
@pytest.mark.parametrize("flags", [[], ["--light"]])
def test_a_training_job_gets_its_source_line_and_its_curves(flags, forked, tmp_path):
    script = training_script(tmp_path, "os.chdir('/')", SQRT_AT_STEP_6)
    assert forked.tfdbg("check", *flags, "--report", tmp_path / "r.html", script).status == 1
    written = Page(tmp_path / "r.html")
    assert re.search(r'class="line marked">.*the guilty line', written.html)
    assert "Gradient norm" in written.text and "NaN at step 6" in written.text


@needs_torch
@pytest.mark.parametrize(
    ("form", "body", "kept"),
    [
        ("check", SQRT_AT_STEP_6, "NaN was born at sqrt"),
        ("audit", "optimizer.zero_grad = lambda: None\nfor _ in range(5): step()", "stale-gradients"),
    ],
)
def test_no_source_leaves_out_files_and_lines(form, body, kept, forked, tmp_path):
    script = training_script(tmp_path, body)
    forked.tfdbg(form, "--report", tmp_path / "all.html", script)
    forked.tfdbg(form, "--report", tmp_path / "r.html", "--no-source", script)
    whole, written = Page(tmp_path / "all.html"), Page(tmp_path / "r.html")
    for part in ("train.py", str(tmp_path), ".backward()"):
        assert part in whole.text and part not in written.text
    assert kept in written.text


def test_the_prompt_reports_why_and_then_the_last_diff(tmp_path):
    commands = ["run", f"report {tmp_path / 'why.html'}", "diff reference", f"report {tmp_path / 'diff.html'}"]
    flags = [word for command in commands for word in ("-x", command)]
    assert tfdbg(*flags, *dense().save(tmp_path)) == 0
    assert "No NaN" in Page(tmp_path / "why.html").text
    assert "A and B are the same" in Page(tmp_path / "diff.html").text


def test_a_forgotten_file_name_does_not_overwrite_the_model(tmp_path, capfd):
    first, *others = changed_pair(tmp_path)
    before = first.read_bytes()
    assert tfdbg("diff", "--report", first, *others) == 2
    assert first.read_bytes() == before and "would overwrite" in capfd.readouterr().err


def test_a_long_run_with_long_names_stays_under_two_megabytes():
    runs = [new_run({"x": floats([1, 2])}) for _ in range(2)]
    for scale, run in enumerate(runs, 1):
        name = "x"
        for number in range(1500):
            name = add(run, f"{number}{'<&>' * 300}", floats([scale, number]), [name]).name
        run.results = [run.tensors[-1]]
    html = page("diverge", "diff", compare(Side("A", "a", runs[0]), Side("B", "b", runs[1])), Disclosure())
    assert len(html.encode()) < 2_000_000 and "Of 1,501 pairs" in html


@settings(max_examples=60, derandomize=True, deadline=None)
@given(arrays.arrays(arrays.scalar_dtypes(), arrays.array_shapes(min_dims=0, max_dims=3, min_side=0, max_side=9)))
def test_any_tensor_is_drawn_with_finite_coordinates(value):
    html = fragment(Tensor.of("t", value))
    assert not re.search(r'd="[^"]*(nan|inf)', html)
    if value.dtype.kind == "f" and value.size > 1:
        assert ("</i> NaN" in html) == np.isnan(value).any()


@settings(max_examples=100, derandomize=True, deadline=None)
@given(st.lists(st.floats(), min_size=1, max_size=30))
def test_any_curve_stays_inside_its_chart(figures):
    chart = line_chart("loss", "step", list(enumerate(figures)))
    assert all(0 <= x <= 1 and 0 <= y <= 1 for x, y in chart.points)
    assert len(chart.points) == np.isfinite(figures).sum()


def test_a_thinned_curve_keeps_its_spike():
    figures = [(step, 2.0 if step == 54_321 else 1.0) for step in range(100_000)]
    chart = line_chart("loss", "step", figures)
    assert len(chart.points) <= 600 and (54_321 / 99_999, 1) in chart.points
