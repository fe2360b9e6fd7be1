"""`diff` never passes what it did not compare."""

import json
import textwrap

import pytest

from tests.onnx_models import build, dense, floats, node
from tests.runtimes.onnx.watching import trace, watched
from tests.support import run_tfdbg
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.app.diff.comparison import compare_sides, explanation
from tfdbg_cli.app.diff.sides import SideRuns
from tfdbg_cli.core.unseen import Unseen

DETACH = """
    import sys
    import torch
    torch.manual_seed(0)
    body, head = torch.nn.Linear(4, 4), torch.nn.Linear(4, 1)
    optimizer = torch.optim.AdamW([*body.parameters(), *head.parameters()])
    hidden = body(torch.randn(8, 4))
    if sys.argv[1:]:
        hidden = hidden.detach()
    head(hidden).square().mean().backward()
    optimizer.step()
"""


def test_two_scripts_diverge_at_a_detach(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(textwrap.dedent(DETACH))
    done = run_tfdbg("diff", "--json", "train.py", "train.py cut", cwd=tmp_path)
    origin = json.loads(done.stdout)["origin"]
    assert (done.returncode, origin["code"], origin["side"], origin["line"]) == (1, "missing_gradient", "B", 9)


def test_a_script_that_steps_its_optimizer_without_a_backward_pass_diverges(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "train.py").write_text(textwrap.dedent(DETACH))
    (tmp_path / "forgetful.py").write_text(textwrap.dedent(DETACH).replace(".backward()", ".item()"))
    done = run_tfdbg("diff", "--json", "train.py", "forgetful.py", cwd=tmp_path)
    origin = json.loads(done.stdout)["origin"]
    assert (done.returncode, origin["code"], origin["side"]) == (1, "missing_gradient", "B")
    assert "B runs no backward pass" in origin["cause"]


@pytest.mark.parametrize("of_one_run", [True, False])
def test_a_side_that_was_cut_short_is_unchecked(of_one_run):
    model, unseen = dense(), Unseen("the rest", "The watch gave up.", cut_short=True)
    first, second = (trace(model.session, model.feed) for _ in range(2))
    if of_one_run:
        second.missed(unseen)
    sides = SideRuns("a", [first]), SideRuns("b", [second], unseen=[] if of_one_run else [unseen])
    found = compare_sides(*sides, Tolerance())
    assert (found.to_json()["verdict"], found.to_json()["unseen"]) == ("unchecked", ["the rest"])
    assert explanation(found).startswith("Unchecked. Not compared: the rest.")


def test_runs_that_only_one_side_has_are_named_and_fail_if_the_last_raised():
    model = build([node("Reshape", "fold", ["x", "shape"])], {"x": floats([1, 2])}, {"shape": [2, 1]})
    (short, short_runs), (long, long_runs) = watched(model.session), watched(model.session)
    for session in (short, short, long, long, long):
        model.run(session)
    sides = SideRuns("a", short_runs), SideRuns("b", long_runs)
    assert explanation(compare_sides(*sides, Tolerance())).startswith("Not compared: the runs that only one side has")
    with pytest.raises(Exception, match="Reshape"):
        long.run(None, {"x": floats([1, 2, 3])})
    assert compare_sides(*sides, Tolerance()).verdict == "error"
