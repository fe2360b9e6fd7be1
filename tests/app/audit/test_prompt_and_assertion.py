"""`audit` at the prompt and on a recording, and `assert_sound`."""

import json
from textwrap import dedent

import pytest

from tests.support import run_tfdbg
from tfdbg_cli.analysis.audit.kept_runs import audit_kept_runs
from tfdbg_cli.app.cli import main
from tfdbg_cli.app.diff.sides import Collector
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.testing import assert_sound

torch = pytest.importorskip("torch")

SCREEN = Screen(80, 24, color=False)
SOFTMAX_TWICE = """\
    import torch
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(4):
        optimizer.zero_grad()
        probabilities = model(torch.randn(8, 4)).softmax(-1){comment}
        torch.nn.functional.cross_entropy(probabilities, torch.randint(3, [8])).backward()
        optimizer.step()
"""


def written(folder, comment=""):
    (folder / "train.py").write_text(dedent(SOFTMAX_TWICE).format(comment=comment))
    return folder / "train.py"


def train(activation, steps=4):
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for _ in range(steps):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(activation(model(torch.randn(8, 4))), torch.randint(3, [8])).backward()
        optimizer.step()


def test_every_link_of_the_answer_at_the_prompt_leads_somewhere(tmp_path):
    collector = Collector()
    run_script(str(written(tmp_path)), [], Attachment(collector))
    shell = Shell(Debugger.of_runs(collector.runs, collector.runs[-1]), all_commands())
    page = shell.execute("audit", SCREEN)
    assert [finding["rule"] for finding in page.data["findings"]] == ["double-activation"]
    assert any(".softmax(-1)" in line.text for line in page.lines)
    links = [span.command for line in page.lines for span in line.spans if span.command]
    assert {link.split()[0] for link in links} == {"help", "ps", "runs", "pt"}
    for link in links:
        assert shell.execute(link, SCREEN).data is not None, link
    assert shell.execute("audit --ignore double-activation", SCREEN).data["verdict"] == "healthy"


def test_with_no_kept_run_nothing_is_passed():
    assert audit_kept_runs([]).verdict == "unchecked"


def test_a_recording_is_audited(tmp_path):
    commands = ["-x", "run", "-x", "run", "-x", f"save {tmp_path / 'saved'}"]
    assert run_tfdbg("--ui", "batch", *commands, written(tmp_path)).returncode == 0
    done = run_tfdbg("audit", "--json", tmp_path / "saved")
    assert [finding["rule"] for finding in json.loads(done.stdout)["findings"]] == ["double-activation"]


def test_a_comment_in_the_script_makes_it_pass(tmp_path, capfd):
    assert main(["audit", str(written(tmp_path, "  # tfdbg: ignore[double-activation]"))]) == 0
    assert "Ignored:  double-activation at train.py" in capfd.readouterr().out


def test_assert_sound_on_a_function():
    assert_sound(train, [lambda logits: logits])
    with pytest.raises(AssertionError, match="double-activation at test_prompt_and_assertion"):
        assert_sound(train, [lambda logits: logits.softmax(-1)])
    assert_sound(train, [lambda logits: logits.softmax(-1)], ignore=["double-activation"])


def test_a_function_runs_to_its_end_after_the_steps_that_are_watched():
    calls = []
    assert_sound(
        train, [lambda logits: logits if calls.append(1) or len(calls) < 4 else logits.softmax(-1), 6], steps=3
    )
    assert len(calls) == 6


def test_assert_sound_on_a_script(tmp_path):
    with pytest.raises(AssertionError, match=r"double-activation at train.py:[67]"):
        assert_sound(written(tmp_path))


def test_assert_sound_fails_if_it_saw_nothing():
    with pytest.raises(AssertionError, match="Unchecked"):
        assert_sound(lambda: None)
    with pytest.raises(BadArguments, match="cannot be audited"):
        assert_sound(3)
