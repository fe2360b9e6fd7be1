import json
import os
import subprocess
import sys

from tests.runtimes.torch.programs import write

# Each rank trains twice: passing over the bad step, and then under tfdbg. Only rank 1 has a bad row.
DDP_JOB = """
    import io, json, os, sys
    from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
    from tfdbg_cli.app.session import Options, Session
    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", f"file://{__file__}.store", rank=rank, world_size=2)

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
    with watching_all_runtimes(session.attach()):
        found = train(None)
    session.close()
    samples = json.loads(stream.getvalue().splitlines()[0])["data"]
    print(json.dumps({"same": found == expected, "rows": [sample["row"] for sample in samples if sample["part"]]}))
    torch.distributed.destroy_process_group()
"""


def test_every_rank_skips_and_only_the_rank_with_the_bad_row_blames_one(tmp_path):
    command = [sys.executable, write(tmp_path, DDP_JOB)]
    environments = [os.environ | {"RANK": str(rank), "WORLD_SIZE": "2"} for rank in range(2)]
    ranks = [subprocess.Popen(command, env=env, stdout=subprocess.PIPE, text=True) for env in environments]
    try:
        answers = [json.loads(rank.communicate(timeout=200)[0]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    assert answers == [{"same": True, "rows": []}, {"same": True, "rows": [5]}]
