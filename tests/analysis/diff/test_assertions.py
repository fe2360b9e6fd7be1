"""The assertions, and pytest --tfdbg."""

import subprocess
import sys
import textwrap
from pathlib import Path

import numpy as np
import pytest

from tests.onnx_models import build, dense, floats, node
from tfdbg_cli.testing import assert_healthy, assert_same


def test_assert_same_names_the_node():
    model, changed = dense(), dense()
    assert_same(model.proto, model.session, model.feed)
    changed.proto.graph.node[1].op_type = "Abs"
    with pytest.raises(AssertionError, match=r"diverge at relu \(Abs\)"):
        assert_same(model.session, changed.proto, model.feed)


def test_assert_healthy_names_the_origin():
    model = build([node("Sqrt", "root", ["x"]), node("Exp", "grow", ["root_out"])], {"x": floats([1])})
    assert_healthy(model.proto, model.feed)
    with pytest.raises(AssertionError, match="NaN was born at root"):
        assert_healthy(model.proto, floats([-1]))


def test_assert_healthy_takes_a_function_and_leaves_its_feed_alone():
    torch = pytest.importorskip("torch")
    x = np.array([1.0, -1.0])
    with pytest.raises(AssertionError, match=r"aten\.log"):
        assert_healthy(lambda x: torch.log_(x) + 1, x)
    assert x.tolist() == [1, -1]


def test_the_plugin_imports_nothing_heavy():
    code = "import sys, tfdbg_cli.app.pytest.plugin; sys.exit('numpy' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_pytest_opens_the_debugger_on_a_fault_and_on_a_divergence(tmp_path):
    source = f"""\
        import sys
        sys.path.insert(0, {str(Path(__file__).parents[3])!r})
        from tests.onnx_models import build, dense, floats, node
        from tfdbg_cli.testing import assert_same

        def test_sound():
            dense().run(dense().session)

        def test_nan():
            model = build([node("Sqrt", "root", ["x"])], dict(x=floats([-1])))
            model.run(model.session)

        def test_divergence():
            model, changed = dense(), dense()
            changed.proto.graph.node[1].op_type = "Abs"
            assert_same(model.proto, changed.proto, model.feed)
    """
    (tmp_path / "test_models.py").write_text(textwrap.dedent(source))
    command = [sys.executable, "-m", "pytest", "--tfdbg", "--tfdbg-command", "list_tensors", "--tb=no"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert done.stdout.count("tfdbg> list_tensors") == 2
    assert "root_out" in done.stdout
    assert "1 failed, 2 passed" in done.stdout


def test_pytest_shows_its_progress_after_a_stop(tmp_path):
    pytest.importorskip("torch")
    (tmp_path / "test_model.py").write_text(
        "import torch\ndef test_root():\n    assert (torch.nn.Linear(1, 1)(torch.ones(1)) * 0 - 1).sqrt() > 0\n"
    )
    command = [sys.executable, "-m", "pytest", "--tfdbg", "--tfdbg-command", "why", "-v"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, stdin=subprocess.DEVNULL)
    assert "NaN was born at sqrt" in done.stdout
    assert "FAILED" in done.stdout.partition("= FAILURES =")[0]
    assert "Captured stdout" not in done.stdout


def test_assert_same_fails_on_a_result_that_only_one_side_gives():
    torch = pytest.importorskip("torch")
    with pytest.raises(AssertionError, match=r"Not compared: \S+ of B"):
        assert_same(lambda x: x.sin(), lambda x: (x.sin(), x.cumsum(0)[:2]), torch.randn(5))
