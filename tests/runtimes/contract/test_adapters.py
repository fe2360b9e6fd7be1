"""What every adapter must do, or declare that it cannot."""

import json

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from tests.onnx_models import floats
from tests.runtimes.contract.programs import PROGRAMS
from tests.support import debug, run_tfdbg
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.shell.tokens import quote
from tfdbg_cli.trace.run import Capability

pytestmark = pytest.mark.filterwarnings("ignore:invalid value")

GOOD = floats([[1, 2, 3], [4, 5, 6]])
BAD = floats([[1, 2, 3], [4, -5, 6]])


class Subject:
    """A program, and the names that its adapter gave to the root and the feed."""

    def __init__(self, program):
        self.program = program
        run, _ = debug(program.target, ["run"], self._first_run, runtime=program.runtime)
        root = next(found for found in run.executions if "sqrt" in found.node.op.lower() + found.node.name)
        self.capabilities = run.runtime.capabilities
        self.node_name, self.tensor_name = root.node.name, root.outputs[0].name
        self.node, self.tensor, self.feed = map(quote, (self.node_name, self.tensor_name, next(iter(run.feeds))))

    def _first_run(self, wrapped):
        self.program.call(wrapped, GOOD)
        return wrapped.current_run

    def plain(self, x):
        return self.program.call(self.program.target, x)

    def debug(self, *commands, inputs=(GOOD,), ok=True, **options):
        def call(wrapped):
            return [self.program.call(wrapped, x.copy()) for x in inputs]

        results, records = debug(self.program.target, commands, call, runtime=self.program.runtime, **options)
        assert len(records) == len(commands)
        assert all(record["ok"] for record in records) == ok, "\n".join(record["text"] for record in records)
        return results[-1], records

    def skip_unless(self, capability, *commands):
        """An adapter that lacks a capability must say so."""
        if capability not in self.capabilities:
            assert "is not available" in self.debug(*commands, ok=False)[1][-1]["text"]
            pytest.skip(f"declares no {capability.name}")


@pytest.fixture(scope="module", params=PROGRAMS, ids=lambda make: make.__name__)
def subject(request):
    return Subject(request.param())


@pytest.mark.parametrize("commands", [[], ["run"], ["run -n"], ["step", "step", "continue"]], ids=str)
@pytest.mark.parametrize("x", [GOOD, BAD], ids=["good", "bad"])
def test_the_program_gets_its_own_result(subject, commands, x):
    assert_array_equal(subject.debug(*commands, inputs=[x])[0], subject.plain(x))


def test_feeds_values_and_statistics_are_the_real_ones(subject):
    _, (feed, _, listing, printed) = subject.debug(f"pf {subject.feed}", "run", "lt", f"pt {subject.tensor}")
    row = next(row for row in listing["data"] if row["name"] == subject.tensor_name)
    roots = np.sqrt(GOOD)
    assert_array_equal(feed["data"]["values"], GOOD)
    assert_allclose(printed["data"]["values"], roots, rtol=1e-6)
    assert (row["dtype"], row["shape"], row["nan"], row["inf"]) == ("float32", [2, 3], 0, 0)
    assert_allclose([row[key] for key in ("min", "max", "mean", "std")], [1, 6**0.5, roots.mean(), roots.std()], 1e-5)


def read_only_commands(subject):
    tensor, node = subject.tensor, subject.node
    return [
        *("lt", "why", "lsn", f"pt {tensor}[1, -2:] -s", f"plot {tensor}", f"x {tensor}"),
        *(f"ev `{subject.tensor_name}` * 2", f"ni {node} -a", f"li {node} -r", f"lo {node} -r"),
    ]


def test_the_origin_of_a_nan_is_named_with_its_run_and_element(subject):
    result, (record,) = subject.debug("why", inputs=[GOOD, BAD], stop="fault")
    origin = record["data"]["origin"]
    assert [origin[key] for key in ("node", "index", "run", "phase")] == [subject.node_name, [1, 1], 2, "forward"]
    assert_array_equal(result, subject.plain(BAD))


def test_a_healthy_job_never_stops(subject):
    _, records = debug(
        subject.program.target,
        ["why"],
        lambda wrapped: subject.program.call(wrapped, GOOD),
        subject.program.runtime,
        stop="fault",
    )
    assert records == []


def test_a_value_injected_at_a_breakpoint_reaches_the_caller(subject):
    result, _ = subject.debug(f"break {subject.node}", "continue", f"inject {subject.tensor}[0] 0", "continue")
    assert_allclose(result, np.tanh(np.sqrt(GOOD) * [[0], [1]]) * 2, rtol=1e-5)


def test_a_feed_can_be_injected_and_an_injection_undone(subject):
    assert_allclose(subject.debug(f"inject {subject.feed} 1", "run")[0], np.full((2, 3), np.tanh(1) * 2), rtol=1e-5)
    undone, _ = subject.debug(
        f"break {subject.node}", "continue", f"inject {subject.tensor} 0", "inject -u", "continue"
    )
    assert_array_equal(undone, subject.plain(GOOD))


def test_going_back_recomputes_what_follows_an_edit(subject):
    subject.skip_unless(Capability.REVERSE, "step", "reverse_step")
    result, _ = subject.debug("run", f"invoke_stepper {subject.node}", f"inject {subject.tensor} 0", "continue")
    assert_array_equal(result, np.zeros((2, 3)))


def test_a_node_knows_the_users_line(subject):
    if Capability.SOURCE not in subject.capabilities or "onnx" in subject.program.target.__class__.__module__:
        pytest.skip("no source made this graph")
    origin = subject.debug("run", inputs=[BAD])[1][0]["data"]["origin"]
    with open(origin["file"]) as source:
        assert "sqrt(" in source.readlines()[origin["line"] - 1]
    assert "programs.py" in subject.debug("run", f"bt {subject.node}")[1][1]["text"]


def test_every_view_of_a_profile_has_the_same_total(subject):
    subject.skip_unless(Capability.PROFILE, "run -p")
    result, (_, *views) = subject.debug(
        "run -p", *(f"profile {view}" for view in ("scope", "graph", "code", "op", "kernel"))
    )
    totals = [view["data"]["total_us"] for view in views]
    assert totals[0] > 0
    assert_allclose(totals, totals[0])
    assert_array_equal(result, subject.plain(GOOD))


def test_a_run_that_has_begun_refuses_to_be_profiled(subject):
    subject.skip_unless(Capability.PROFILE, "run -p")
    assert "whole, unedited run" in subject.debug("step", "run -p", ok=False)[1][1]["text"]


def test_a_recording_answers_as_the_live_run_did(subject, tmp_path):
    commands = read_only_commands(subject)
    _, live = subject.debug("run", *commands, f"save {tmp_path}/kept", inputs=[BAD])
    arguments = [word for command in commands for word in ("-x", command)]
    done = run_tfdbg("--json", *arguments, tmp_path / "kept")
    recorded = [json.loads(line) for line in done.stdout.splitlines()]
    assert [record["data"] for record in recorded[: len(commands)]] == [record["data"] for record in live[1:-1]]
    assert main(["check", str(tmp_path / "kept")]) == 1


def test_a_repro_shows_the_fault_without_tfdbg(subject, tmp_path):
    if Capability.EXPORT not in subject.capabilities:
        pytest.skip("declares no EXPORT")
    _, (_, record) = subject.debug("run", f"repro {tmp_path}/bug", inputs=[BAD])
    assert record["data"]["shows_fault"], record["text"]
    assert "import tfdbg" not in (tmp_path / "bug/repro.py").read_text()
