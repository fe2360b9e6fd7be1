import json
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.onnx_models import build, countdown, dense, floats, node
from tests.recording.support import bytes_in, commands_on, finding_in, levels, record, recorder_for, rooted
from tests.support import debug, run_tfdbg
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.errors import BadInput, ValueMissing
from tfdbg_cli.core.protos.recording_pb2 import Envelope
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.runtimes.adapter import Attachment

SERVE = """
import itertools, sys
from tests.recording.support import rooted, levels
session = rooted(20_000).session
for step in itertools.islice(itertools.count(1), int(sys.argv[1])):
    session.run(None, levels(step, size=20_000)[0])
    print(step, flush=True)
"""
ENVIRONMENT = {**os.environ, "PYTHONPATH": os.getcwd()}


def numbers(folder):
    return [run.number for run in open_recording(str(folder)).runs]


def two_logs_and_a_gather():
    """Both logs make a NaN, and only the second's is gathered: telling them apart takes the op itself."""
    nodes = [
        node("Log", "first", ["a"]),
        node("Log", "second", ["b"]),
        node("Concat", "join", ["first_out", "second_out"], axis=0),
        node("Gather", "pick", ["join_out", "places"]),
    ]
    return build(nodes, {"a": floats([-1, 2, 3]), "b": floats([1, 2, -3])}, {"places": np.array([1, 5])})


@pytest.mark.parametrize(("make", "origin"), [(countdown, "sampler/body/root"), (two_logs_and_a_gather, "second")])
def test_why_gives_the_live_answer_with_no_budget_at_all(tmp_path, make, origin):
    model = make()
    record(tmp_path, model, budget=0)
    _, (_, live) = debug(model.session, ["run", "why"], model.run)
    assert commands_on(tmp_path, "why")[0]["data"] == live["data"]
    assert live["data"]["origin"]["node"].endswith(origin.rpartition("/")[2])


def test_read_only_commands_answer_as_they_do_live(tmp_path):
    model = dense()
    commands = ["lt", "lt -a", "pt relu_out", "pt w1[0]", "pf x", "plot relu_out", "x relu_out", "ev `relu_out`.sum()"]
    commands += ["ni relu -a -d", "li project -r", "lo hidden -r", "why", "profile op", "lp"]
    _, (_, *live, saved) = debug(model.session, ["run -p", *commands, f"save {tmp_path}"], model.run)
    assert saved["ok"], saved["text"]
    for recorded, expected in zip(commands_on(tmp_path, *commands), live, strict=True):
        assert recorded["ok"], recorded["text"]
        assert recorded["data"] == expected["data"], recorded["command"]
    assert not any(record["ok"] for record in commands_on(tmp_path, "step", "run", "watch relu"))


def test_recent_runs_rotate_but_the_first_fault_and_its_past_stay(tmp_path):
    record(tmp_path, rooted(), levels(*[1] * 9, -1, *[1] * 5, -2, *[1] * 4), keep=3)
    assert numbers(tmp_path) == [8, 9, 10, 18, 19, 20]
    assert finding_in(tmp_path)["origin"]["run"] == 10
    assert len(list(tmp_path.glob("values-*"))) <= 6


def test_values_stay_within_the_budget_and_the_newest_are_kept(tmp_path):
    record(tmp_path, rooted(10_000), levels(*range(1, 21), size=10_000), budget=600_000)
    assert 400_000 < len(bytes_in(tmp_path, "*.npz")) <= 600_000
    assert len(list(tmp_path.glob("weights-*"))) == 1
    recording = open_recording(str(tmp_path))
    assert recording.first_shown.named("scale_out")[0].value()[0] == 80
    assert recording.first_shown.named("gain")[0].value()[0] == 4
    oldest = recording.runs[0].named("scale_out")[0]
    assert oldest.statistics().max == 4
    with pytest.raises(ValueMissing, match="--budget"):
        oldest.value()


def test_healthy_infinities_are_no_fault(tmp_path):
    model = build([node("Add", "mask", ["x", "hide"])], {"x": floats([1, 2])}, {"hide": floats([0, -np.inf])})
    record(tmp_path, model, [model.feed] * 3)
    assert open_recording(str(tmp_path)).first_shown.number == 3
    assert finding_in(tmp_path)["verdict"] == "healthy"


def test_op_that_raises_is_recorded_with_its_operands(tmp_path):
    model = build([node("Reshape", "fold", ["x", "shape"])], {"x": floats([1, 2, 3])}, {"shape": np.array([2, 2])})
    with pytest.raises(Exception, match="eshape"):
        record(tmp_path, model, budget=0)
    assert (finding_in(tmp_path)["verdict"], finding_in(tmp_path)["origin"]["node"]) == ("error", "fold")
    assert_array_equal(open_recording(str(tmp_path)).first_shown.feeds["x"].value(), [1, 2, 3])


def test_no_values_leaks_no_element_and_still_finds_the_origin(tmp_path):
    secrets = floats([1234.5677, -8765.4321, 3141.5926, 2718.2817, 1618.0339, 5772.1567])
    scalar, token = floats(4669.2016), np.array([31337, 424242, 555777, 919191, 737373])
    nodes = [
        node("LeakyRelu", "leak", ["x"], alpha=0.73125),
        node("Constant", "literal", [], value_float=float(scalar)),
        node("Mul", "scale", ["leak_out", "literal_out"]),
        node("Log", "log", ["scale_out"]),
        node("Identity", "ids", ["tokens"]),
    ]
    record(tmp_path, build(nodes, {"x": secrets, "tokens": token}, outputs=["log_out", "ids_out"]), values=False)
    content = bytes_in(tmp_path)
    for number in (*secrets, scalar[()], np.float32(0.73125), *token):
        spellings = [number.tobytes(), np.float64(number).tobytes(), str(number)[:6].encode()]
        assert not any(spelling in content for spelling in spellings), number
    assert not list(tmp_path.glob("*.npz"))
    assert finding_in(tmp_path)["origin"]["node"] == "log"
    assert "--no-values" in commands_on(tmp_path, "pt x")[0]["text"]


def test_existing_folder_is_never_written_to(tmp_path):
    record(tmp_path / "old", dense())
    before = bytes_in(tmp_path)
    for taken in (tmp_path / "old", tmp_path, tmp_path / "old" / "recording.pb"):
        with pytest.raises(BadInput, match="never overwrites"):
            recorder_for(taken)
    assert bytes_in(tmp_path) == before


def test_newer_recording_says_to_upgrade(tmp_path):
    record(tmp_path, dense())
    (tmp_path / "recording.pb").write_bytes(Envelope(format_version=2).SerializeToString())
    with pytest.raises(BadInput, match=r"version 2.*Upgrade"):
        open_recording(str(tmp_path))


def test_damaged_last_run_falls_back_and_a_damaged_fault_is_not_passed_over(tmp_path):
    record(tmp_path / "well", rooted(), levels(1, 2))
    record(tmp_path / "ill", rooted(), levels(1, -1, 1))
    for path in tmp_path.glob("*/run-00000002*"):
        path.write_bytes(path.read_bytes()[:-20])
    shown = open_recording(str(tmp_path / "well")).first_shown
    assert shown.number == 1
    assert "damaged" in shown.notices[0]
    with pytest.raises(BadInput, match="damaged"):
        open_recording(str(tmp_path / "ill"))


def test_threads_each_get_their_runs_recorded(tmp_path):
    session = decorate(rooted().session, Attachment(recorder_for(tmp_path)))

    def serve(level):
        for feed in levels(*[level] * 5):
            session.run(None, feed)

    threads = [threading.Thread(target=serve, args=[level]) for level in (1, 4, 9)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    roots = [run.named("root_out")[0].value()[0] for run in open_recording(str(tmp_path)).runs]
    assert sorted(roots) == [2] * 5 + [4] * 5 + [6] * 5


def test_every_finished_run_opens_after_kill_9(tmp_path):
    (tmp_path / "serve.py").write_text(SERVE)
    command = [sys.executable, "-m", "tfdbg_cli", "record", "-o", tmp_path / "r", tmp_path / "serve.py", "1000"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=ENVIRONMENT) as job:
        for _ in range(15):
            job.stdout.readline()
        job.send_signal(signal.SIGKILL)
    runs = open_recording(str(tmp_path / "r")).runs
    assert len(runs) >= 15
    assert [run.feeds["x"].value()[-1] for run in runs] == list(range(1, len(runs) + 1))


@pytest.mark.parametrize(("largest_file", "runs"), [(50_000, [1, 2, 3]), (200, None)])
def test_full_disk_never_ends_the_job(tmp_path, largest_file, runs):
    resource = pytest.importorskip("resource")
    (tmp_path / "serve.py").write_text(SERVE)

    def fill_disk():
        resource.setrlimit(resource.RLIMIT_FSIZE, (largest_file, largest_file))

    environment = {**ENVIRONMENT, "PYTHONDONTWRITEBYTECODE": "1"}
    done = run_tfdbg("record", "-o", tmp_path / "r", tmp_path / "serve.py", 3, preexec_fn=fill_disk, env=environment)
    assert (done.returncode, done.stdout.split()) == (0, ["1", "2", "3"])
    assert "3 of 3 runs could not be recorded in full" in done.stderr
    assert not list(tmp_path.rglob("*.partial"))
    if runs:
        assert numbers(tmp_path / "r") == runs


def test_recording_is_checked_with_no_framework(tmp_path):
    assert run_tfdbg("record", "-o", tmp_path / "r", tmp_path / "absent.onnx").returncode == 2
    assert run_tfdbg("record", "-o", tmp_path / "r", *countdown().save(tmp_path)).returncode == 0
    without_frameworks = (
        "import sys; sys.modules.update(dict.fromkeys(['onnx', 'onnxruntime', 'torch', 'jax', 'tensorflow', 'tvm']));"
        "from tfdbg_cli.app.cli.entry import main; sys.exit(main())"
    )
    done = subprocess.run(
        [sys.executable, "-c", without_frameworks, "check", "--json", tmp_path / "r"], capture_output=True
    )
    assert done.returncode == 1, done.stderr
    assert json.loads(done.stdout)["origin"]["op"] == "Sqrt"


def test_showing_a_run_opens_at_its_fault_or_else_at_its_tensors(tmp_path):
    record(tmp_path, rooted(), levels(1, -1))
    healthy, faulty = commands_on(tmp_path, "runs 1", "runs 2")
    assert (healthy["data"]["run"], "run #1" in healthy["text"], "flip_out" in healthy["text"]) == (1, True, True)
    assert "NaN was born at root" in faulty["text"]
