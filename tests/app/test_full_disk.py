"""On a file system that really fills up: a small one, mounted where only the test's own process sees it."""

import os
import shlex
import shutil
import subprocess
import sys

import pytest

from tests.onnx_models import dense
from tests.recording.support import finding_in

TFDBG = shlex.join([sys.executable, "-m", "tfdbg_cli"])
SERVE = """
from tests.recording.support import rooted, levels
session = rooted().session
for feed in levels(*[1] * 60, -1):
    session.run(None, feed)
"""


@pytest.fixture
def on_small_disk(tmp_path):
    """Runs shell lines in `tmp_path`, where `disk` holds 64 kB. What they leave on it is copied to `left`."""
    (tmp_path / "disk").mkdir()

    def run(lines):
        script = f"mount -t tmpfs -o size=64k tmpfs disk || exit\n{lines}\ncp -r disk left"
        command = ["unshare", "--mount", "--map-root-user", "sh", "-c", script]
        environment = {**os.environ, "PYTHONPATH": os.getcwd(), "XDG_CONFIG_HOME": str(tmp_path / "disk")}
        return subprocess.run(command, cwd=tmp_path, env=environment, input="", capture_output=True, text=True)

    if not shutil.which("unshare") or run("exit").returncode:
        pytest.skip("this process may not mount a file system")
    return run


def test_the_first_fault_is_recorded_on_a_disk_that_earlier_runs_filled(tmp_path, on_small_disk):
    (tmp_path / "serve.py").write_text(SERVE)
    assert "No space left on device" in on_small_disk(f"{TFDBG} record -o disk/night serve.py").stderr
    assert finding_in(tmp_path / "left" / "night")["origin"]["op"] == "Sqrt"


def test_commands_name_the_file_that_did_not_fit_and_settings_survive(tmp_path, on_small_disk):
    writes = {"a.txt": "lt > disk/a.txt", "b.npy": "pt relu -w disk/b.npy", "c.json": "profile -w disk/c.json"}
    writes["d"] = "repro relu disk/d"
    commands = ["run -p", *writes.values(), "config set graph_recursion_depth 7"]
    done = on_small_disk(
        "mkdir disk/tfdbg; echo 'mouse_mode = off' > disk/tfdbg/config; cat /dev/zero > disk/filler\n"
        + f"{TFDBG} "
        + shlex.join([*map(str, dense().save(tmp_path)), *(f"-x{command}" for command in commands)])
    )
    for name in writes:
        assert f"Cannot write disk/{name}: No space left on device." in done.stdout + done.stderr
    assert "this session only" in done.stdout
    assert {path.name: path.read_text() for path in (tmp_path / "left" / "tfdbg").iterdir()} == {
        "config": "mouse_mode = off\n"
    }
