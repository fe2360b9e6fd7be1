"""Cause codes, places, and detectors other than the built-in one."""

import re
from pathlib import Path

import numpy as np
import pytest

from tests.onnx_models import build, floats, node
from tests.support import debug
from tfdbg_cli import diff
from tfdbg_cli.analysis.detectors import Detectors
from tfdbg_cli.analysis.findings import CauseCode, Finding, Verdict
from tfdbg_cli.trace.model import Execution, Node, Role, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Capability, Run, Runtime

ROOT = Path(__file__).parents[2]


def test_the_manual_lists_exactly_the_codes_that_are_given():
    section = (ROOT / "docs/reference/json.md").read_text("utf-8").partition("## Cause codes")[2].partition("\n#")[0]
    source = "".join(path.read_text("utf-8") for path in (ROOT / "tfdbg_cli").rglob("*.py"))
    given = {CauseCode[name].value for name in re.findall(r"CauseCode\.(\w+)", source)}
    assert set(re.findall(r"`(\w+)`", section.partition("\n- ")[2])) == given == set(CauseCode)


@pytest.mark.parametrize(
    ("op", "operands", "code"),
    [
        ("Log", [0], "log_of_zero"),
        ("Sqrt", [-4], "out_of_domain"),
        ("Div", [0, 0], "zero_over_zero"),
        ("Div", [3, 0], "division_by_zero"),
        ("Exp", [100], "overflow"),
        ("Neg", [np.nan], "nonfinite_feed"),
    ],
)
def test_why_gives_a_code_beside_the_cause(op, operands, code):
    feed = {f"x{count}": floats([0.5, operand]) for count, operand in enumerate(operands)}
    model = build([node(op, "culprit", list(feed))], feed)
    _, records = debug(model.session, ["run", "why"], model.run)
    assert records[-1]["data"]["origin"]["code"] == code


@pytest.mark.parametrize(
    ("op", "attributes", "code"), [("Tanh", {}, "different_op"), ("Softmax", {"axis": 0}, "different_attribute")]
)
def test_diff_gives_a_code_beside_the_cause(op, attributes, code):
    feed = {"x": floats(np.random.default_rng(0).normal(size=(4, 4)))}
    a, b = node("Softmax", "last", ["x"], axis=1), node(op, "last", ["x"], **attributes)
    found = diff(build([a], feed).proto, build([b], feed).proto, feed)
    assert found.origin["code"] == code


def run_of_log(number, operand):
    feed = Tensor.of("x", floats([operand]), Role.FEED)
    with np.errstate(all="ignore"):
        result = Tensor.of("loss", np.log(feed.value()))
    run = Run(Runtime("toy", Capability.VALUES), feeds={"x": feed}, number=number, step=number + 10)
    run.add(Execution(Node("log", "log", OpKind.LOG), [feed], [result]))
    run.results, run.finished = [result], True
    return run


class Spikes:
    """Finds a result that is over twice that of the run before."""

    def __init__(self):
        self.losses = {}

    def may_be_faulty(self, run):
        self.losses[run.number] = run.results[0].value().item()
        return self.losses[run.number] > 2 * self.losses.get(run.number - 1, np.inf)

    def findings(self, run):
        if self.may_be_faulty(run):
            yield Finding(Verdict.DIVERGE, notes=["spike"])


def test_a_place_gives_its_training_step():
    assert Detectors().judge(run_of_log(1, -1)).to_json()["origin"]["step"] == 11


def test_a_further_detector_sees_every_run_and_finds_a_fault_that_is_no_nan():
    spikes = Spikes()
    detectors = Detectors(extra=[spikes])
    runs = [run_of_log(number, operand) for number, operand in enumerate([-1, 3, 3, 100], 1)]
    assert [detectors.is_faulty(run) for run in runs] == [True, False, False, True]
    assert list(spikes.losses) == [1, 2, 3, 4]
    assert detectors.judge(runs[0]).verdict is Verdict.NONFINITE
    assert detectors.judge(runs[-1]).notes == ["spike"]


def test_an_ignored_fault_is_healthy_and_still_reported():
    finding = Detectors(["log"], [Spikes()]).judge(run_of_log(1, -1))
    assert not finding.is_fault
    assert [origin.cause.code for origin in finding.ignored] == [CauseCode.OUT_OF_DOMAIN]
