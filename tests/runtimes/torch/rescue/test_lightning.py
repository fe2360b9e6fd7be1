import pytest

from tests.runtimes.torch.programs import write
from tests.runtimes.torch.rescue.jobs import alone, assert_identical, saved_by, succeeded

pytest.importorskip("lightning")

JOB = """
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1))
        def training_step(self, batch, index):
            return None if index == {passed_over} else F.mse_loss(self.net(batch[0].log()), batch[1])
        def configure_optimizers(self):
            return torch.optim.Adam(self.parameters())

    x, task = torch.rand(16, 3) + 0.5, Task()
    x[9, 0] = {element}
    trainer = lightning.Trainer(
        max_epochs=1, logger=False, enable_checkpointing=False, enable_progress_bar=False, accelerator="cpu",
        gradient_clip_val=0.1,
    )
    trainer.fit(task, torch.utils.data.DataLoader(list(zip(x, torch.randn(16, 1))), batch_size=4))
    torch.save((task.state_dict(), trainer.optimizers[0].state_dict()), __file__ + ".pt")
"""


def job(folder, element=-1, passed_over=None):
    return write(folder, JOB.format(element=element, passed_over=passed_over))


def test_the_bad_row_is_found_and_its_step_skipped(tmp_path):
    expected = alone(job(tmp_path, passed_over=2))
    samples, _, _ = succeeded(path := job(tmp_path), ["samples", "skip", "continue"])
    assert [sample["index"] for sample in samples if sample["part"]] == [9]
    assert_identical(saved_by(path), expected)


def test_a_retry_is_stepped_through_and_mended(tmp_path):
    expected = alone(job(tmp_path, element=1))
    _, _, nodes, _, _ = succeeded(path := job(tmp_path), ["retry", "step 3", "lsn", "inject log[1, 0] 0", "detach"])
    assert [node["name"] for node in nodes] == ["stack", "stack_1", "log"]
    assert_identical(saved_by(path), expected)
