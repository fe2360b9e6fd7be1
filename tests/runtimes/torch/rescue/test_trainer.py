import pytest

from tests.runtimes.torch.programs import write
from tests.runtimes.torch.rescue.jobs import alone, assert_identical, saved_by, succeeded

pytest.importorskip("transformers")
pytest.importorskip("accelerate")

# Row 13 has a loss weight of NaN. Without tfdbg, `drop_bad_steps` has a callback drop that step's gradients.
TRAINER_JOB = """
    from transformers import GPT2Config, GPT2LMHeadModel, Trainer, TrainerCallback, TrainingArguments

    class WeightedTrainer(Trainer):
        def compute_loss(self, model, inputs, return_outputs=False, num_items_in_batch=None):
            tokens = inputs["input_ids"]
            logits = model(input_ids=tokens).logits[:, :-1]
            losses = F.cross_entropy(logits.transpose(1, 2), tokens[:, 1:], reduction="none").mean(1)
            return (losses * inputs["count"].log()).mean()  # origin

    class DropBadSteps(TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, model, **others):
            if not all(weight.grad.isfinite().all() for weight in model.parameters()):
                model.zero_grad()

    model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_positions=8, n_embd=16, n_layer=1, n_head=2))
    data = [{{"input_ids": torch.randint(30, (8,)), "count": -1.0 if row == 13 else 2.0}} for row in range(48)]
    arguments = TrainingArguments(
        __file__ + ".out", per_device_train_batch_size=4, gradient_accumulation_steps={micro_batches}, use_cpu=True,
        num_train_epochs=1, report_to=[], save_strategy="no", remove_unused_columns=False, disable_tqdm=True,
    )
    trainer = WeightedTrainer(model, arguments, train_dataset=data, callbacks=[DropBadSteps()] * {drop_bad_steps})
    trainer.train()
    torch.save((model.state_dict(), trainer.optimizer.state_dict(), trainer.state.global_step), __file__ + ".pt")
"""


@pytest.mark.parametrize("micro_batches", [1, 2])
def test_a_trainer_job_is_stopped_explained_skipped_and_finished(tmp_path, micro_batches):
    expected = alone(write(tmp_path, TRAINER_JOB.format(micro_batches=micro_batches, drop_bad_steps=True)))
    path = write(tmp_path, TRAINER_JOB.format(micro_batches=micro_batches, drop_bad_steps=False))
    finding, samples, _, _ = succeeded(path, ["why", "samples", "skip", "continue"])
    assert (finding["origin"]["op"], finding["origin"]["code"]) == ("aten.log", "out_of_domain")
    assert [sample["index"] for sample in samples if sample["part"]] == [13]
    assert len(samples) == 4 * micro_batches
    assert_identical(saved_by(path), expected)
    assert all(weight.isfinite().all() for weight in expected[0].values())
