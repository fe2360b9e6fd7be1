"""A profile whose times are given, so that every figure has an exact answer."""

import gzip
import json
import shutil
import subprocess

import numpy as np
import pytest

from tests.onnx_models import build, countdown, floats, node
from tests.support import Collector
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.protos import pprof_pb2, profile_pb2
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.profile import Profile, Timing

SCREEN = Screen(80, 20, color=False, scrolls=True)
MICROS = {"a/first": 10, "a/act": 2, "b/second": 100, "b/odd": 5, "join": 3}


def diamond():
    """Two MatMuls share a weight, and two paths share an ancestor."""
    nodes = [
        node("MatMul", "a/first", ["x", "w"]),
        node("Relu", "a/act", ["a/first_out"]),
        node("MatMul", "b/second", ["a/act_out", "w"]),
        node("Hardmax", "b/odd", ["a/act_out"]),
        node("Add", "join", ["b/second_out", "b/odd_out"]),
    ]
    return build(nodes, {"x": floats(np.ones((2, 8)))}, {"w": floats(np.ones((8, 8)))})


def shell_of(model, *times):
    collector = Collector()
    session = decorate(model.session, Attachment(collector))
    for micros in times:
        model.run(session)
        timings = [
            Timing(names, "op", tuple(names.split("+")), at, us) for at, (names, us) in enumerate(micros.items())
        ]
        collector.runs[-1].profile = Profile(200, timings, "Given", warm_up=len(times) > 2 and micros is times[0])
    return Shell(Debugger.of_runs(collector.runs, collector.runs[-1]), all_commands())


def data(shell, line):
    output = shell.execute(line, SCREEN)
    assert output.ok, [row.text for row in output.lines]
    return output.data() if callable(output.data) else output.data


def rows(tree):
    return {tree["name"]: tree} | {name: row for child in tree["children"] for name, row in rows(child).items()}


@pytest.fixture(scope="module")
def shell():
    return shell_of(diamond(), MICROS)


@pytest.mark.parametrize("view", ["scope", "graph", "code", "op"])
def test_every_view_counts_each_node_and_shared_weight_once(shell, view):
    root = data(shell, f"profile {view}")
    assert [root[key] for key in ("total_us", "params", "bytes", "count")] == [120, 64, 5 * 64, 5]
    assert root["flops"] == 2 * (2 * 2 * 8 * 8) + 16 + 16
    assert sum(row["self_us"] for row in rows(root).values()) == 120


def test_the_slow_node_tops_each_view(shell):
    assert data(shell, "profile scope")["children"][0]["children"][0]["name"] == "b/second"
    assert data(shell, "profile graph")["children"][0]["children"][0]["name"] == "b/second"
    assert data(shell, "profile op")["children"][0]["name"] == "MatMul"
    assert data(shell, "lp")[0]["name"] == "b/second"


def test_unknown_flops_are_not_zero(shell):
    assert rows(data(shell, "profile"))["b/odd"]["flops"] is None
    text = "\n".join(line.text for line in shell.execute("profile -select float_ops", SCREEN).lines)
    assert "unknown" in text
    assert "≥544" in text
    assert "60% of 200 us wall time" in text


@pytest.mark.parametrize(
    ("flags", "shown", "total"),
    [
        ("-max_depth 1", "b a join", 120),
        ("-min_micros 10", "b b/second a a/first", 120),
        ("--hide b/sec.*,a", "b b/odd a/first join a/act", 120),
        ("-show_name_regexes .*/.*d", "b/second b/odd", 120),
        ("-start_name_regexes a", "a a/first a/act", 120),
        ("-trim_name_regexes b -order_by name", "a a/act a/first b join", 120),
        ("-account_type_regexes MatMul,Relu", "b b/second a a/first a/act", 112),
        ("-hide_name_regexes b/second -account_displayed_op_only", "a a/first a/act b b/odd join", 20),
        ("-min_params 1", "a a/first", 120),
    ],
)
def test_only_accounting_changes_the_total(shell, flags, shown, total):
    root = data(shell, f"profile scope {flags}")
    assert (list(rows(root))[1:], root["total_us"]) == (shown.split(), total)


def test_a_click_folds_a_row(shell):
    def fold_marks(line):
        spans = [span for row in shell.execute(line, SCREEN).lines for span in row.spans]
        return [span for span in spans if span.text in "▾▸" and span.command], [span.text for span in spans]

    marks, texts = fold_marks("profile")
    assert "second" in texts
    marks, texts = fold_marks(marks[1].command)
    assert (marks[1].text, "second" in texts) == ("▸", False)
    assert "second" in fold_marks(marks[1].command)[1]


def test_runs_after_warm_up_are_averaged_with_their_spread_and_can_be_compared():
    shell = shell_of(diamond(), {"join": 900}, {"join": 10, "a/act": 7}, {"join": 30, "a/act": 6})
    root = data(shell, "profile")
    assert (root["runs"], rows(root)["join"]["total_us"]) == ([2, 3], 20)
    assert rows(root)["join"]["spread_us"] == pytest.approx(np.std([10, 30], ddof=1))
    assert data(shell, "profile --step 1")["total_us"] == 900
    changes = [tuple(row.values()) for row in data(shell, "profile --compare 2")]
    assert changes == [("join", 10, 30), ("a/act", 7, 6)]


def test_a_fused_kernel_is_shared_by_flops_and_an_unmapped_one_is_kept():
    found = rows(data(shell_of(diamond(), {"a/first+a/act": 272, "Reorder": 8}), "profile"))
    assert [found[name]["self_us"] for name in ("a/first", "a/act", "(runtime)/Reorder")] == [256, 16, 8]


def test_a_loop_holds_its_body_once():
    found = rows(data(shell_of(countdown(3), {"sampler": 1, "sampler/body/root": 9}), "profile"))
    assert (found["sampler"]["self_us"], found["sampler"]["total_us"], found["sampler/body/root"]["count"]) == (
        1,
        10,
        3,
    )


def test_the_peak_of_memory_names_what_was_alive(shell):
    peak = data(shell, "profile memory")
    assert (peak["bytes"], peak["node"]) == (3 * 64, "b/odd")
    assert {row["name"] for row in peak["alive"]} == {"a/act_out", "b/second_out", "b/odd_out"}


@pytest.mark.parametrize(
    ("flags", "names"),
    [("-e '>10us'", "b/second a/first"), ("-o [3us,5us] -r", "join b/odd"), ("-t Mat -s node", "a/first b/second")],
)
def test_the_flat_table_filters_and_sorts(shell, flags, names):
    assert [row["name"] for row in data(shell, f"lp {flags}")] == names.split()


def test_exports_read_back(shell, tmp_path):
    for line in ("scope -w {}/s.pb", "op -w {}/o.pb", "-w {}/t.json", "-output timeline:outfile={}/t", "-w {}/p.pprof"):
        data(shell, "profile " + line.format(tmp_path))
    scope = profile_pb2.GraphNodeProto.FromString((tmp_path / "s.pb").read_bytes())
    by_op = profile_pb2.MultiGraphNodeProto.FromString((tmp_path / "o.pb").read_bytes())
    assert (scope.total.micros, scope.children[0].children[0].op) == (120, "MatMul")
    assert [child.name for child in by_op.children[0].graph_nodes] == ["a/first", "b/second"]
    assert json.loads((tmp_path / "t.json").read_text()) == data(shell, "profile")
    events = json.loads((tmp_path / "t").read_text())["traceEvents"]
    assert {event["name"]: event["dur"] for event in events if event["ph"] == "X"} == MICROS
    samples = pprof_pb2.Profile.FromString(gzip.decompress((tmp_path / "p.pprof").read_bytes())).sample
    assert sum(sample.value[0] for sample in samples) == 120_000


@pytest.mark.skipif(not shutil.which("go"), reason="needs Go, for pprof")
def test_pprof_itself_reads_the_export(shell, tmp_path):
    data(shell, f"profile -w {tmp_path}/p.pprof")
    top = subprocess.run(["go", "tool", "pprof", "-top", tmp_path / "p.pprof"], capture_output=True, text=True).stdout
    assert "of 120us total" in top
    assert next(line for line in top.splitlines() if "100us" in line).endswith("b/second")


def test_a_chain_deeper_than_any_parser_nests_exports_whole(tmp_path):
    names = [f"n{count}" for count in range(1200)]
    chain = [
        node("Neg", name, [source]) for name, source in zip(names, ["x", *(n + "_out" for n in names)], strict=False)
    ]
    shell = shell_of(build(chain, {"x": floats([1])}), dict.fromkeys(names, 1))
    assert sum(row["self_us"] for row in rows(data(shell, "profile graph")).values()) == 1200
    data(shell, f"profile graph -w {tmp_path}/g.pb")
    assert profile_pb2.GraphNodeProto.FromString((tmp_path / "g.pb").read_bytes()).total.micros == 1200
