"""Light watching of real trainers, of `generate`, and of jobs with two ranks."""

import json
import subprocess
import sys

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tfdbg_cli.trace.control import Level, Plan

torch = pytest.importorskip("torch")

GPT2 = """
import transformers
config = transformers.GPT2Config(vocab_size=32, n_positions=16, n_embd=8, n_layer=1, n_head=2)
config.bos_token_id = config.eos_token_id = 0
model = transformers.GPT2LMHeadModel(config)
"""
TRAINER = f"""{GPT2}
tokens = torch.randint(1, 31, (16, 6))
tokens[11, 2] = 31
data = [dict(input_ids=row, labels=row) for row in tokens]
def spoil(module, inputs, output):
    return output / (inputs[0] != 31)[..., None]  # origin
model.transformer.wte.register_forward_hook(spoil)
class InOrder(transformers.Trainer):
    def _get_train_sampler(self, *args):
        return torch.utils.data.SequentialSampler(data)
arguments = transformers.TrainingArguments(
    __file__ + ".out", per_device_train_batch_size=2, gradient_accumulation_steps=2, num_train_epochs=1,
    save_strategy="no", report_to=[], use_cpu=True, disable_tqdm=True,
)
InOrder(model, arguments, train_dataset=data).train()
"""
LIGHTNING = """
import lightning
class Task(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(3, 4), nn.Dropout(0.2), nn.Linear(4, 1))
    def training_step(self, batch, index):
        loss = self.net(batch[0].log()).square().mean()  # origin
        self.log("loss", loss)
        return loss
    def configure_optimizers(self):
        return torch.optim.Adam(self.parameters())
x = torch.rand(16, 3) + 0.5
x[9, 0] = -1
trainer = lightning.Trainer(
    max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu",
    gradient_clip_val=1.0
)
trainer.fit(Task(), torch.utils.data.DataLoader(list(zip(x * 2)), batch_size=4))
"""
RANKS = """
import json, sys, torch.distributed as dist
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter
from tfdbg_cli.trace.control import Level, Plan
rank = int(sys.argv[1])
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
print(json.dumps(answer))
dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    ("package", "source"), [("transformers", TRAINER), ("lightning", LIGHTNING)], ids=["hf", "lightning"]
)
def test_trainer_with_a_bad_batch_gets_the_origin_of_the_full_mode(package, source, tmp_path):
    pytest.importorskip(package)
    path = write(tmp_path, source)
    (run, finding), (full_run, full_finding) = check(path, light=True), check(path)
    ours, theirs = finding.origins[0].execution, full_finding.origins[0].execution
    assert (run.replayed, run.disagreement, run.step, ours.node.location().line) == (True, None, 3, marked_line(path))
    assert (run.number, run.step, ours.node.name) == (full_run.number, full_run.step, theirs.node.name)


def test_token_of_generate_is_replayed_with_its_cache(tmp_path):
    pytest.importorskip("transformers")
    source = f"""{GPT2}
model.transformer.wpe.register_forward_hook(lambda _, inputs, output: output / (inputs[0] != 5)[..., None])  # origin
model.eval().generate(torch.tensor([[1, 2, 3]]), max_new_tokens=6, min_new_tokens=6, pad_token_id=0)
"""
    path = write(tmp_path, source)
    run, finding = check(path, light=True)
    assert (run.number, run.disagreement) == (check(path)[0].number, None)
    assert finding.origins[0].execution.node.location().line == marked_line(path)
    assert not runs_of(path, Plan(Level.CHECK), light=True)[run.number - 2].replayed


def test_two_ranks_find_the_rank_at_fault_and_go_on_together(tmp_path):
    path = write(tmp_path, RANKS)
    ranks = [subprocess.Popen([sys.executable, path, str(rank)], stdout=subprocess.PIPE, text=True) for rank in (0, 1)]
    try:
        answers = [json.loads(rank.communicate(timeout=120)[0].splitlines()[-1]) for rank in ranks]
    finally:
        for rank in ranks:
            rank.kill()
    for kind in ("ddp", "fsdp"):
        first, second = (answer[kind] for answer in answers)
        assert first["same"] and second["same"]
        assert [run[:2] for run in first["runs"]] == [[step, step == 3] for step in (1, 2, 3, 4)]
        assert (first["runs"][2][2][0][1], second["runs"][2][2][0][0]) == ("other_rank", "aten.sqrt")
        assert first["runs"][1][3] == pytest.approx(first["norms"][1], rel=1e-5)
