"""In GitHub Actions, a finding annotates its line."""

import json

import pytest

from tests.app.scripts import training_script
from tests.handlers.report.programs import faulty_model, tfdbg
from tests.onnx_models import dense
from tests.support import run_tfdbg
from tfdbg_cli.app.annotations import annotations


@pytest.fixture
def in_github(monkeypatch, tmp_path):
    monkeypatch.setenv("GITHUB_ACTIONS", "true")
    monkeypatch.setenv("GITHUB_WORKSPACE", str(tmp_path))


def commands_in(text):
    return [line for line in text.splitlines() if line.startswith("::")]


def test_the_line_is_given_from_the_repositorys_root(forked, tmp_path):
    (tmp_path / "src").mkdir()
    script = training_script(tmp_path / "src", "(step() - 100 + torch.ones(1, requires_grad=True)).log().backward()")
    finding = json.loads(forked.tfdbg("check", "--json", script).stdout)
    (command,) = annotations(finding, str(tmp_path))
    last_line = len(script.read_text().splitlines())
    assert command.startswith(f"::error file=src/train.py,line={last_line},title=tfdbg%3A nonfinite at log::")


def test_each_finding_of_an_audit_is_annotated():
    places = [{"file": None, "line": None}, {"file": "/job/a,b.py", "line": 7}]
    finding = {"rule": "wrong-mode", "message": "50% are dropped.", "fix": "Call eval().", "places": places}
    assert annotations({"verdict": "faulty", "findings": [finding]}, "/job") == [
        "::error file=a%2Cb.py,line=7,title=tfdbg%3A wrong-mode::50%25 are dropped.%0AFix: Call eval()."
    ]


@pytest.mark.usefixtures("in_github")
def test_a_name_cannot_add_a_command_and_json_stays_clean(tmp_path):
    done = run_tfdbg("check", "--json", *faulty_model("a\n::warning::b").save(tmp_path))
    assert json.loads(done.stdout)["verdict"] == "nonfinite"
    (command,) = commands_in(done.stderr)
    assert command.startswith("::error title=tfdbg%3A nonfinite at a%0A%3A%3Awarning%3A%3Ab::square root")


@pytest.mark.usefixtures("in_github")
def test_a_healthy_model_is_not_annotated(tmp_path, capfd):
    assert tfdbg("check", *dense().save(tmp_path)) == 0
    assert commands_in(capfd.readouterr().out) == []
