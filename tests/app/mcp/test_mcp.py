"""The SDK's own client, talking to `tfdbg mcp` over standard input and output."""

import asyncio
import json
import os
import random
import sys

import numpy as np
import pytest

from tests.app.attach.jobs import SERVING, RunningJob
from tests.terminal import ROOT
from tfdbg_cli.app.mcp.bounds import MAX_CHARACTERS, bounded

NOISY = """
import os, sys
print('{"jsonrpc": "2.0", "id": 1, "result": {}}', "x" * 200_000, flush=True)
os.write(1, b"\\xff not JSON\\n")
os.system("echo from a child")
assert sys.stdin.read() == ""
open(sys.argv[1], "w").close()
"""


def converse(folder, conversation):
    """Run `conversation(call)`, where `call(tool, **arguments)` gives the answer, or an error's text."""
    mcp = pytest.importorskip("mcp")
    server = mcp.StdioServerParameters(
        command=sys.executable, args=["-m", "tfdbg_cli", "mcp"], cwd=folder, env=os.environ | {"PYTHONPATH": str(ROOT)}
    )

    async def main():
        async with mcp.Client(server) as client:

            async def call(tool, **arguments):
                result = await client.call_tool(tool, arguments)
                text = result.content[0].text
                assert len(text) < 3 * MAX_CHARACTERS
                assert result.is_error or json.loads(text) == result.structured_content
                return text if result.is_error else result.structured_content

            assert {"check", "audit", "diff", "command"} <= {tool.name for tool in (await client.list_tools()).tools}
            await conversation(call)

    asyncio.run(main())


def save_model(path, op):
    from onnx import TensorProto, helper, save

    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [300, 300]) for name in "xy")
    graph = helper.make_graph([helper.make_node(op, ["x"], ["y"], "only")], "model", [x], [y])
    save(helper.make_model(graph, ir_version=9, opset_imports=[helper.make_opsetid("", 17)]), path)


def test_verdicts_arrive_whatever_the_program_prints(tmp_path):
    (tmp_path / "noisy.py").write_text(NOISY + SERVING)
    (tmp_path / "hung.py").write_text("import time; time.sleep(500)")
    (tmp_path / "empty.py").write_text("")
    save_model(tmp_path / "abs.onnx", "Abs")
    save_model(tmp_path / "neg.onnx", "Neg")

    async def conversation(call):
        finding = await call("check", target="noisy.py", args=["poison"])
        assert (finding["exit_status"], finding["origin"]["op"]) == (1, "Log")
        assert "from a child" in finding["program_output"]
        assert (await call("diff", a="abs.onnx", b="neg.onnx"))["exit_status"] == 1
        assert (await call("audit", target="empty.py"))["verdict"] == "unchecked"
        assert "missing.py does not exist" in await call("check", target="missing.py")
        assert "No verdict came in 0.5 s" in await call("check", target="hung.py", timeout=0.5)

    converse(tmp_path, conversation)


def test_commands_reach_a_model_a_recording_and_a_job(forked_onnx, tmp_path):
    save_model(tmp_path / "log.onnx", "Log")
    np.save(tmp_path / "x.npy", np.full((300, 300), -1, np.float32))
    forked_onnx.tfdbg("record", "-o", tmp_path / "recording", tmp_path / "log.onnx", "--feed", tmp_path / "x.npy")
    job = RunningJob(forked_onnx, tmp_path / "job", SERVING, ["check"])

    async def conversation(call):
        ran = await call("command", target="log.onnx", command="run", args=["--feed", "x.npy"])
        assert "NaN was born at only" in ran["text"]
        printed = await call("command", target="log.onnx", command="pt x -a")
        assert printed["ok"] and "truncated" in printed
        assert "NaN was born at only" in (await call("command", target="recording", command="why"))["text"]
        assert "one command at a time" in await call("command", target="recording", command="lt\nexit")
        job.goes_on()
        assert job.pid in [listed["pid"] for listed in (await call("jobs"))["jobs"]]
        assert "log_out" in (await call("command", target=job.pid, command="run"))["text"]
        assert (await call("command", target=job.pid, command="continue", timeout=0.2))["pending"]
        await call("command", target=job.pid, command="detach")
        assert (await call("command", target=job.pid, command="step"))["ok"]
        assert job.is_still()

    try:
        converse(tmp_path, conversation)
        assert job.goes_on().finish() == 0  # the server's end lets the job go
    finally:
        job.process.kill()


@pytest.mark.parametrize("seed", range(8))
def test_any_answer_is_cut_to_the_bound_and_keeps_its_verdict(seed):
    generator = random.Random(seed)

    def nested(depth):
        if depth == 0:
            return "é" * generator.choice([1, 50, 5000])
        items = [nested(depth - 1) for _ in range(generator.choice([1, 3, 9]))]
        return items if generator.random() < 0.5 else {str(index): item for index, item in enumerate(items)}

    answer = {"verdict": "faulty", "data": nested(seed % 5)}
    cut = bounded(answer)
    assert len(json.dumps(cut)) <= MAX_CHARACTERS and cut["verdict"] == "faulty"
    assert cut == answer or "truncated" in cut
