"""Lightning starts the second rank itself, and that rank takes the root of a negative number in step 3."""

import lightning
import torch


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(4, 1)

    def training_step(self, batch, index):
        shift = -100 if (self.global_rank, index) == (1, 2) else 1
        return torch.sqrt(self.layer(batch).square() + shift).mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.01)


quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=1, **quiet)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(48, 4), batch_size=4, num_workers=1))
