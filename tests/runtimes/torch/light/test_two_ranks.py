"""Light jobs with two ranks. They share one pair of processes, since starting those takes most of the time."""

import json
import os
import subprocess
import sys

import pytest

from tests.runtimes.torch.programs import write

RANKS = """
import json, os, torch.distributed as dist
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter
from tfdbg_cli.trace.control import Level, Plan
rank = int(os.environ["RANK"])
dist.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)

class Dropping:
    def __init__(self):
        self.seen = []
    def run_starting(self, run):
        return Plan(Level.CHECK)
    def node_finished(self, run, execution):
        pass
    def run_finished(self, run):
        origins = [[o.execution.node.op, o.cause.code] for o in find_fault(run).origins[:1]]
        self.seen.append([run.step, run.replayed, origins, run.health.grad_norm if not origins else None])
        if run.pending:
            run.pending.drop()

def train(kind, skips):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 8), nn.Dropout(0.2), nn.Linear(8, 2))
    if kind == "ddp":
        model = nn.parallel.DistributedDataParallel(model)
    else:
        from torch.distributed.fsdp import fully_shard
        mesh = dist.device_mesh.init_device_mesh("cpu", (2,))
        fully_shard(model[0], mesh=mesh), fully_shard(model, mesh=mesh)
    optimizer, norms = torch.optim.Adam(model.parameters()), []
    for step in range(4):
        x = torch.rand(3, 4) + rank - 5.0 * (rank == 1 and step == 2)
        optimizer.zero_grad()
        model(x.sqrt()).square().mean().backward()
        norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        norms.append(float(getattr(norm, "full_tensor", norm.clone)()))
        if not (skips and step == 2):
            optimizer.step()
    return [getattr(weight, "to_local", weight.detach)() for weight in model.parameters()], norms

answer = {}
for kind in ("ddp", "fsdp"):
    (expected, norms), observer = train(kind, skips=True), Dropping()
    with TorchAdapter().install(Attachment(observer, light=True)):
        weights, _ = train(kind, skips=False)
    answer[kind] = dict(runs=observer.seen, norms=norms, same=all(map(torch.equal, weights, expected)))

# Each rank trains twice: passing over the bad step, and then at the prompt. Only rank 1 has a bad row.
import io
from tfdbg_cli.app.session import Options, Session
def train(passed_over):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    X = torch.randn(6, 2, 8, 4)
    X[3, 1, 5] = float("nan")
    for step in range(6):
        if step != passed_over:
            model(X[step, rank]).square().mean().backward()
            optimizer.step(); optimizer.zero_grad()
    moments = [value for state in optimizer.state.values() for value in state.values()]
    return [value.tolist() for value in (*model.state_dict().values(), *moments)]

expected, stream = train(3), io.StringIO()
session = Session(Options("fault", commands=["samples", "skip", "continue"], json=True, stream=stream, light=True))
with TorchAdapter().install(session.attach()):
    found = train(None)
session.close()
samples = json.loads(stream.getvalue().splitlines()[0])["data"]
answer["rescue"] = {"same": found == expected, "rows": [sample["row"] for sample in samples if sample["part"]]}
print(json.dumps(answer))
dist.destroy_process_group()
"""


def test_two_ranks_find_the_rank_at_fault_and_go_on_together(tmp_path):
    path = write(tmp_path, RANKS)
    environments = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    ranks = [
        subprocess.Popen([sys.executable, path], env=env, stdout=subprocess.PIPE, text=True) for env in environments
    ]
    try:
        answers = [json.loads(rank.communicate(timeout=200)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for kind in ("ddp", "fsdp"):
        first, second = (answer[kind] for answer in answers)
        assert first["same"] and second["same"]
        assert [run[:2] for run in first["runs"]] == [[step, step == 3] for step in (1, 2, 3, 4)]
        assert (first["runs"][2][2][0][1], second["runs"][2][2][0][0]) == ("other_rank", "aten.sqrt")
        assert first["runs"][1][3] == pytest.approx(first["norms"][1], rel=1e-5)
    assert [answer["rescue"] for answer in answers] == [{"same": True, "rows": []}, {"same": True, "rows": [5]}]
