import signal
import threading
from collections import namedtuple

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tfdbg_cli
from tests.handlers.viewer import BATCH, new_run
from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import debug
from tfdbg_cli import RichTextLines, get_run_short_description, get_run_start_intro
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.trace.run import RunKind

Pair = namedtuple("Pair", "first second")


@pytest.mark.parametrize(
    ("fetches", "feeds", "description"),
    [
        ("logits", {"a": 1, "b": 2}, "run #3: 1 output (logits); 2 inputs"),
        (["a", ("b", {"c": Pair("d", ["e"])})], {"x y": 1}, "run #3: 4 outputs; 1 input (x y)"),
        ({"only": ["logits"]}, None, "run #3: 1 output (logits); 0 inputs"),
    ],
)
def test_a_title_names_one_and_counts_several(fetches, feeds, description):
    assert get_run_short_description(3, fetches, feeds) == description


def test_a_callable_runner_is_described_as_such():
    assert "make_callable" in get_run_short_description(1, "y", {}, is_callable_runner=True)
    assert "make_callable" in get_run_start_intro(1, "y", {}, {}, is_callable_runner=True).lines[0]


def test_the_intro_links_to_feeds_filters_and_ways_on():
    intro = get_run_start_intro(12, ["a", "b"], {"my input": 1}, {"large": None})
    commands = {span.command for line in intro.rich_lines for span in line.spans}
    assert {"pf 'my input'", "run -f large", "run", "run -n", "step"} <= commands
    assert {"run", "step", "exit"} <= set(intro.menu.captions())
    assert "Run #12" in intro.lines
    assert "  (no feeds)" in get_run_start_intro(1, "a", {}, {}).lines


def roots(inputs):
    """A program that takes the root of each input in turn."""
    model = build([node("Sqrt", "root", ["x"]), node("Neg", "negate", ["root_out"])], {"x": floats([1])})
    return model.session, lambda session: [session.run(None, {"x": floats([x])})[0].item() for x in inputs]


def stops(commands, inputs=(1, 4, 9, 16, 25), **options):
    """The title of the stop that each command led to."""
    session, program = roots(inputs)
    results, records = debug(session, commands, program, **options)
    assert_array_equal(results, program(session))
    titles = [record["text"].partition("\n")[0].split(" │ ") for record in records]
    return [f"{title[1].partition(':')[0]} {title[-1]}" if len(title) > 1 else None for title in titles]


def test_run_stops_at_the_end_of_each_run_in_turn():
    assert stops(["run", "r"]) == ["run #1 ✓ run-end", "run #2 ✓ run-end"]


def test_an_unwatched_run_stops_before_the_next():
    assert stops(["run -n", "run", "run -n"]) == ["run #2 run-start", "run #2 ✓ run-end", "run #4 run-start"]


def test_run_times_watches_only_the_last():
    assert stops(["run -t 3", "run -t 2"]) == ["run #3 ✓ run-end", "run #5 ✓ run-end"]


def test_run_times_from_the_stepper_counts_the_run_under_way():
    assert stops(["step", "run -t 3"])[1] == "run #3 ✓ run-end"


def test_a_filter_runs_on_until_a_tensor_passes():
    assert stops(["run -f has_inf_or_nan"], [1, 4, -1, 9]) == ["run #3 ✗ NaN in negate_out"]
    assert stops(["run -f has_inf_or_nan -fenn root|negate"], [1, -1]) == [None]


def test_stop_at_fault_opens_why_for_each_bad_run_only():
    assert stops(["continue"], [1, -1, 4, -4], stop="fault") == ["run #4 ✗ NaN in negate_out"]


def test_a_breakpoint_is_awaited_across_runs():
    assert stops(["break if max > 3.5", "continue"])[1] == "run #4 node 1"


def with_filter(tensor_filter):
    session, program = roots([1, 4, 9, 16])

    def call(wrapped):
        wrapped.add_tensor_filter("mine", tensor_filter)
        return program(wrapped)

    results, (record,) = debug(session, ["run -f mine"], call)
    assert results == [-1, -2, -3, -4]
    return record


def test_a_users_filter_gets_the_datum_and_the_tensor():
    record = with_filter(lambda datum, tensor: datum.node_name == "root" and tensor.max() > 2.5)
    assert "run #3" in record["text"]
    assert [row["name"] for row in record["data"]] == ["root_out"]


def test_a_broken_filter_is_reported_and_the_program_goes_on():
    assert "ZeroDivisionError" in with_filter(lambda datum, tensor: 1 / 0)["text"]


def test_a_filter_cannot_change_what_the_program_gets():
    assert "read-only" in with_filter(lambda datum, tensor: tensor.fill(0))["text"]


@pytest.mark.parametrize(
    ("flags", "listed"),
    [
        ("--node_name_filter relu|add", ["relu_out", "add_bias_out"]),
        ("--op_type_filter MatMul", ["hidden_out", "project_out"]),
        ("--tensor_dtype_filter int", []),
    ],
)
def test_name_op_and_dtype_filters_narrow_what_is_listed(flags, listed):
    model = dense()
    _, records = debug(model.session, [f"run {flags}", "lt"], model.run)
    assert [row["name"] for row in records[1]["data"]] == listed


def test_the_program_gets_the_exception_that_the_screen_showed():
    model = build(
        [node("Relu", "first", ["x"]), node("Reshape", "split", ["first_out", "to"])],
        {"x": floats([1, 2, 3])},
        {"to": [2, 2]},
    )
    with pytest.raises(Exception, match="cannot be reshaped") as plain:
        model.run(model.session)

    def call(session):
        with pytest.raises(plain.type) as wrapped:
            model.run(session)
        return wrapped.value

    error, (record,) = debug(model.session, ["run"], call)
    assert str(error) == str(plain.value)
    assert (record["data"]["verdict"], record["data"]["origin"]["node"]) == ("error", "split")
    assert "to = [2,2]" in record["text"]


def test_exit_ends_the_program_with_status_0():
    model = dense()
    with pytest.raises(SystemExit) as ending:
        debug(model.session, ["run", "exit"], model.run)
    assert ending.value.code == 0


def test_a_users_handler_reads_the_run_and_may_call_the_session(capsys):
    model = dense()
    session = tfdbg_cli.wrap(model.session, commands=["run", "mi 2"])

    def handler(args, screen_info=None):
        model.run(session)
        return RichTextLines(f"{session.current_run.tensors[int(args[0])].name} of run {session.current_run.number}")

    session.register_command_handler("mine", handler, "Name a tensor.", prefix_aliases=["mi"])
    with pytest.raises(ValueError, match="run"):
        session.register_command_handler("run", handler, "")
    model.run(session)
    assert "project_out of run 1" in capsys.readouterr().out


def test_a_kept_run_does_not_change_when_the_program_reuses_its_buffers():
    model = dense()
    expected = model.feed["x"] @ model.weights["w1"]

    def call(session):
        model.run(session)[0].fill(np.nan)
        first = session.current_run
        model.feed["x"].fill(7)
        model.run(session)
        return first

    first, _ = debug(model.session, ["run", "run"], call, budget=0)
    np.testing.assert_allclose(first.replay({}).named("hidden_out")[0].value(), expected, rtol=1e-5)
    assert not first.results[0].is_nonfinite()


@pytest.mark.parametrize("options", [{"stop": "fault"}, {}])
def test_threads_that_run_at_once_each_get_their_own_result(options):
    session, _ = roots([])
    results = {}

    def work(wrapped, count):
        results[count] = [wrapped.run(None, {"x": floats([count**2])})[0].item() for _ in range(10)]

    def call(wrapped):
        threads = [threading.Thread(target=work, args=(wrapped, count)) for count in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()

    debug(session, ["step", "lt", "continue", "run"] * 5, call, **options)
    assert results == {count: [-count] * 10 for count in range(4)}


@pytest.mark.parametrize(
    "broken",
    ["runtimes.graph.driver.adopt_results", "runtimes.graph.tracer.measure", "analysis.origin.search.may_have_fault"],
)
@pytest.mark.gives_up
def test_a_bug_of_ours_is_shown_and_the_program_still_gets_its_result(broken, monkeypatch):
    monkeypatch.setattr(f"tfdbg_cli.{broken}", lambda *_: 1 / 0)
    model = dense()
    result, (record,) = debug(model.session, ["run"], model.run)
    assert_array_equal(result, model.run(model.session))
    assert "ZeroDivisionError" in record["text"]


def test_a_signal_in_a_long_watched_run_stops_at_a_node():
    model = countdown(trips=50)

    def call(session):
        session.add_tensor_filter(
            "x", lambda datum, tensor: datum.node_name == "prepare" and signal.raise_signal(signal.SIGUSR1)
        )
        return model.run(session)

    result, records = debug(model.session, ["run -f x", "inject prepare_out 0", "step"], call)
    assert ("Interrupted." in records[0]["text"], records[0]["data"]["node"]) == (True, "prepare")
    assert records[2]["data"]["iteration"] == 0
    assert np.isnan(result).all()


@pytest.mark.parametrize(("options", "words"), [({"stop": "never"}, "start"), ({"ui": "gui"}, "curses")])
def test_a_bad_option_names_the_good_ones(options, words):
    with pytest.raises(tfdbg_cli.TfdbgError, match=words):
        tfdbg_cli.wrap(dense().session, **options)


@pytest.mark.parametrize(("pattern", "stops"), [("roo*", False), ("other*", True)])
def test_one_pattern_to_ignore_need_not_be_in_a_list(pattern, stops):
    model = build([node("Sqrt", "root", ["x"])], {"x": floats([-1])})
    _, records = debug(model.session, ["why"], model.run, stop="fault", ignore=pattern)
    assert bool(records) == stops


def test_runs_and_run_info_give_the_kind_and_the_step():
    run = new_run()
    run.place_in_job(RunKind.EVALUATION, 7)
    shell = Shell(Debugger.of_runs([run], run), all_commands())
    [listed] = shell.execute("runs", BATCH).data()
    for data in (listed, shell.execute("runs 1", BATCH).data, shell.execute("run_info", BATCH).data):
        assert (data["kind"], data["step"]) == ("evaluation", 7)
