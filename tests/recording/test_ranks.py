import os
import shutil
import socket
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from tests.recording.support import commands_on, finding_in, is_fault
from tests.recording.toy_job import write_job
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.runs import find_run
from tfdbg_cli.recording.writer import Policy, Writer

EXAMPLE = Path(__file__).parents[2] / "examples" / "ddp_bad_sample.py"


def line_of(text, script):
    return next(number for number, line in enumerate(script.read_text().splitlines(), 1) if text in line)


def torchrun(ranks, port):
    launcher = ["torch.distributed.run", f"--nproc-per-node={ranks}", "--master-addr=127.0.0.1"]
    return ["-m", *launcher, f"--master-port={port}", "-m", "tfdbg_cli"]


def fork(ranks, port):
    return [Path(__file__).with_name("fork_ranks.py"), str(ranks), str(port)]


def record_job(launcher, ranks, folder, script):
    if not find_spec("torch"):
        pytest.skip("needs torch")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, *launcher(ranks, port), "record", "-o", folder, script]
    environment = {**os.environ, "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0"}
    return subprocess.run(command, capture_output=True, text=True, timeout=280, env=environment)


def test_why_on_any_rank_follows_the_all_reduce_to_the_rank_and_line(tmp_path):
    done = record_job(fork, 4, tmp_path, EXAMPLE)
    assert done.returncode == 0, done.stderr
    assert "step 3: loss nan" not in done.stdout
    assert "step 4: loss nan" in done.stdout
    origin = finding_in(tmp_path)["origin"]
    assert (origin["rank"], origin["line"], origin["index"]) == (3, line_of("torch.log", EXAMPLE), [5, 0])
    recording = open_recording(str(tmp_path))
    steps = [run.number for run in recording.runs if run.rank == 0 and "training step" in (run.label or "")]
    assert origin["run"] == steps[3]
    for number in steps[3:]:
        _, why = commands_on(tmp_path, f"runs {number} -r 0", "why")
        assert why["data"]["origin"] == origin


def test_rank_that_raises_is_blamed_and_leaves_none_hanging(tmp_path):
    script = tmp_path / "train.py"
    script.write_text(EXAMPLE.read_text().replace("prices[5] = -20", "prices = prices[:3]"))
    done = record_job(torchrun, 2, tmp_path / "night", script)
    assert done.returncode == 1
    finding = finding_in(tmp_path / "night")
    assert (finding["verdict"], finding["origin"]["rank"]) == ("error", 1)
    assert finding["origin"]["line"] == line_of("predicted - target", script)


def test_ranks_are_paired_by_their_collectives_not_by_run_numbers(tmp_path):
    write_job(tmp_path, ranks=3, steps=4, culprit=0, bad_step=2, extra_runs_of_rank_0=5)
    origin = finding_in(tmp_path)["origin"]
    assert (origin["rank"], origin["run"], origin["node"]) == (0, 7, "log")


def test_job_opens_at_the_rank_that_sent_the_nan(tmp_path):
    write_job(tmp_path / "job", ranks=12, steps=3, culprit=10, bad_step=2)
    recording = open_recording(str(tmp_path / "job"))
    assert (recording.first_shown.rank, recording.first_shown.number) == (10, 2)
    listed, history, _ = commands_on(tmp_path / "job", "runs -r 4", "history log -s nan", f"save {tmp_path / 'copy'}")
    assert [(run["rank"], run["trouble"]) for run in listed["data"]] == [(4, ""), (4, "NaN in all_reduce"), (4, "")]
    assert [point["value"] for point in history["data"]["points"]] == [0, 1, 0]
    copied = find_run(open_recording(str(tmp_path / "copy")).runs, 2, rank=4)
    assert find_fault(copied).to_json()["origin"]["rank"] == 10


def test_missing_rank_is_owned_up_to(tmp_path):
    write_job(tmp_path, ranks=3, steps=2, culprit=1, bad_step=2)
    shutil.rmtree(tmp_path / "rank-00001")
    text = commands_on(tmp_path, "why")[0]["text"]
    assert "Only 2 of the job's 3 ranks" in text
    assert "what rank 1 sent (not recorded)" in text
    assert finding_in(tmp_path)["origin"] is None


def test_another_job_cannot_add_ranks_but_a_restart_gets_its_own_folder(tmp_path):
    write_job(tmp_path, ranks=2, steps=1, culprit=0, bad_step=1)
    for place in (RankInfo(), RankInfo(1, 2), RankInfo(3, 4)):
        with pytest.raises(BadInput, match="never overwrites"):
            Writer(str(tmp_path), Policy(), is_fault, place)
    Writer(str(tmp_path), Policy(), is_fault, RankInfo(1, 2, restarts=1))
    assert "restart-1" in open_recording(str(tmp_path)).first_shown.notices[0]


COLLECTIVES = """
import torch, torch.distributed as distributed
distributed.init_process_group("gloo")
model = torch.nn.Linear(4, 4)
own = torch.log((model(torch.ones(2, 4)).detach().abs() + 1) * (1 - 2 * distributed.get_rank()))  # origin
parts = [torch.empty_like(own) for _ in range(2)]
distributed.all_gather(parts, own)
whole, swapped, copy = torch.empty(4, 4), torch.empty(2, 4), own.clone()
distributed.all_gather_into_tensor(whole, own)
distributed.all_to_all_single(swapped, own)
distributed.broadcast(copy, 1)
if not distributed.get_rank():
    print(model(torch.cat([*parts, whole, swapped, copy])))
"""


def test_each_kind_of_collective_is_followed_even_from_a_later_run(tmp_path):
    (script := tmp_path / "job.py").write_text(COLLECTIVES)
    assert record_job(fork, 2, tmp_path / "out", script).returncode == 0
    origins = finding_in(tmp_path / "out")["origins"]
    assert [(each["rank"], each["line"]) for each in origins] == [(1, line_of("# origin", script))]
