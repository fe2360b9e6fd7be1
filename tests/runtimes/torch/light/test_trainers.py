"""Light watching of real trainers, and of `generate`."""

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tfdbg_cli.trace.control import Level, Plan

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
