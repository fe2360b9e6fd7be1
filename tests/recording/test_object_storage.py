"""Against a real S3-compatible server, started here on loopback."""

import json
import os
import shutil
import socket
import subprocess
import time
from contextlib import ExitStack
from pathlib import Path

import pytest

from tests.onnx_models import countdown
from tests.recording.support import commands_on, finding_in, levels, record, recorder_for, rooted
from tests.support import run_tfdbg
from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.recording.opening import open_recording

s3fs = pytest.importorskip("s3fs")
pytestmark = pytest.mark.skipif(not shutil.which("weed"), reason="needs weed, from conda-forge's seaweedfs")

KEY, SECRET = "test-key", "test-secret"


def free_ports(count):
    with ExitStack() as held:
        return [held.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


def start_server(folder):
    identity = {"name": "test", "credentials": [{"accessKey": KEY, "secretKey": SECRET}], "actions": ["Admin"]}
    (folder / "s3.json").write_text(json.dumps({"identities": [identity]}))
    flags = [f"-{service}.port{kind}" for service in ("s3", "master", "volume", "filer") for kind in ("", ".grpc")]
    ports = free_ports(len(flags))
    command = ["weed", "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-master.telemetry=false"]
    command += ["-s3", "-s3.ip.bind=127.0.0.1", f"-s3.config={folder / 's3.json'}", "-s3.port.iceberg=0"]
    command += ["-master.volumeSizeLimitMB=64", "-master.raftHashicorp", "-volume.max=100"]
    command += [f"{flag}={port}" for flag, port in zip(flags, ports, strict=True)]
    with open(folder / "log", "w") as log:
        return subprocess.Popen(command, cwd=folder, stdout=log, stderr=log), ports


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    folder = tmp_path_factory.mktemp("s3")
    server, ports = start_server(folder)
    try:
        with pytest.MonkeyPatch.context() as patch:
            for name in [name for name in os.environ if name.startswith("AWS_")]:
                patch.delenv(name)
            for name, value in {
                "AWS_ENDPOINT_URL": f"http://127.0.0.1:{ports[0]}",
                "AWS_ACCESS_KEY_ID": KEY,
                "AWS_SECRET_ACCESS_KEY": SECRET,
                "AWS_DEFAULT_REGION": "us-east-1",
                "AWS_EC2_METADATA_DISABLED": "true",
                "AWS_CONFIG_FILE": os.devnull,
                "AWS_SHARED_CREDENTIALS_FILE": os.devnull,
                "NO_PROXY": "127.0.0.1",
                "no_proxy": "127.0.0.1",
            }.items():
                patch.setenv(name, value)
            wait_for(ports[0], server, folder)
            s3fs.S3FileSystem.clear_instance_cache()
            client = s3fs.S3FileSystem(endpoint_url=os.environ["AWS_ENDPOINT_URL"], key=KEY, secret=SECRET)
            client.mkdir("jobs")
            yield client
    finally:
        s3fs.S3FileSystem.clear_instance_cache()
        server.kill()
        server.wait()
        for port in ports:  # it leaves a socket file for some
            for path in Path("/tmp").glob(f"seaweedfs-*-{port}.sock"):
                path.unlink()


def wait_for(port, server, folder):
    deadline = time.monotonic() + 120
    while server.poll() is None and time.monotonic() < deadline:
        with socket.socket() as probe:
            if not probe.connect_ex(("127.0.0.1", port)):
                return
        time.sleep(0.2)
    pytest.fail((folder / "log").read_text()[-2000:])


def test_flight_recorder_rotates_in_a_bucket(store):
    record("s3://jobs/night", rooted(), levels(1, 4, 9, 16, -1), keep=3)
    runs = open_recording("s3://jobs/night").runs
    assert [run.named("root_out")[0].value()[0] for run in runs[:2]] == [6, 8]
    assert finding_in("s3://jobs/night")["origin"]["node"] == "root"
    assert commands_on("s3://jobs/night", "save s3://jobs/copy")[0]["data"]["runs"] == 3
    assert finding_in("s3://jobs/copy") == finding_in("s3://jobs/night")
    with pytest.raises(BadInput, match="never overwrites"):
        recorder_for("s3://jobs/night")


def test_command_line_records_to_and_checks_a_url(store, tmp_path):
    assert run_tfdbg("record", "-o", "s3://jobs/cli", *countdown().save(tmp_path)).returncode == 0
    assert json.loads(run_tfdbg("check", "--json", "s3://jobs/cli").stdout)["origin"]["op"] == "Sqrt"


def test_missing_recording_gets_a_message(store):
    with pytest.raises(BadInput, match="holds no recording"):
        open_recording("s3://jobs/absent")
