"""Correct programs that train stock models in the usual ways. An audit must find nothing in any of them."""

from tests.analysis.audit.mutations.planting import Program

_HEAD = """\
import tempfile, torch, transformers as t
torch.manual_seed(SEED)
def ids(length=12):
    return torch.randint(3, 50, (24, length))
lengths = torch.randint(6, 13, (24, 1))
tokens, mask = ids(), (torch.arange(12) < lengths).long()
"""
_GPT2 = """\
config = t.GPT2Config(vocab_size=50, n_positions=16, n_embd=16, n_layer=2, n_head=2, bos_token_id=1, eos_token_id=2)
model = t.GPT2LMHeadModel(config)
data = dict(input_ids=tokens * mask, attention_mask=mask, labels=tokens.masked_fill(mask == 0, -100))
"""
_SMALL = "hidden_size=16, num_hidden_layers=2, num_attention_heads=2, intermediate_size=32"
_MODELS = {
    "gpt2": _GPT2,
    "bert": f"""\
model = t.BertForSequenceClassification(t.BertConfig(vocab_size=50, {_SMALL}))
data = dict(input_ids=tokens * mask, attention_mask=mask, labels=tokens[:, 0] % 2)
""",
    "masked-bert": f"""\
model = t.BertForMaskedLM(t.BertConfig(vocab_size=50, {_SMALL}))
hidden = torch.rand(24, 12) < 0.3
data = dict(input_ids=tokens.masked_fill(hidden, 1), labels=tokens.masked_fill(~hidden, -100))
""",
    "t5": """\
config = t.T5Config(vocab_size=50, d_model=16, d_kv=8, d_ff=32, num_layers=1, num_heads=2, decoder_start_token_id=0)
model = t.T5ForConditionalGeneration(config)
data = dict(input_ids=tokens * mask, attention_mask=mask, labels=ids(8))
""",
    "vit": f"""\
model = t.ViTForImageClassification(t.ViTConfig(image_size=8, patch_size=4, num_labels=3, {_SMALL}))
data = dict(pixel_values=torch.randn(24, 3, 8, 8), labels=tokens[:, 0] % 3)
""",
    "whisper": """\
model = t.WhisperForConditionalGeneration(t.WhisperConfig(
    vocab_size=50, num_mel_bins=8, d_model=16, encoder_layers=1, decoder_layers=1, encoder_attention_heads=2,
    decoder_attention_heads=2, encoder_ffn_dim=32, decoder_ffn_dim=32, max_source_positions=10, max_target_positions=16,
    pad_token_id=0, bos_token_id=1, eos_token_id=2, decoder_start_token_id=1, begin_suppress_tokens=None,
))
data = dict(input_features=torch.randn(24, 8, 20), labels=ids(8))
""",
    "llama": f"""\
model = t.LlamaForCausalLM(t.LlamaConfig(vocab_size=50, num_key_value_heads=1, {_SMALL}))
data = dict(input_ids=tokens, labels=tokens.clone())
""",
    "lora": f"""\
import peft
{_GPT2}
lora = peft.LoraConfig(r=2, target_modules=["c_attn"], lora_dropout=0.1, fan_in_fan_out=True, task_type="CAUSAL_LM")
model = peft.get_peft_model(model, lora)
""",
}
_TRAINER = """\
rows = [{{name: column[row] for name, column in data.items()}} for row in range(24)]
with tempfile.TemporaryDirectory() as folder:
    arguments = t.TrainingArguments(
        folder, max_steps=8, per_device_train_batch_size=4, eval_strategy="steps", eval_steps=4, warmup_steps=2,
        save_strategy="no", report_to=[], disable_tqdm=True, use_cpu=True, seed=SEED, {options}
    )
    t.Trainer(model, arguments, train_dataset=rows[:16], eval_dataset=rows[16:]).train()
"""
_LOOP = """\
optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-3)
for epoch in range(2):
    model.train()
    for rows in torch.randperm(16).split(4):
        model(**{name: column[rows] for name, column in data.items()}).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
    model.eval()
    with torch.no_grad():
        print(model(**{name: column[16:] for name, column in data.items()}).loss.item())
"""
_GENERATE = "print(model.generate(tokens[:2, :4], max_new_tokens=4, do_sample=True, pad_token_id=0))\n"
_RELOAD = """\
with tempfile.TemporaryDirectory() as folder, torch.no_grad():
    model.save_pretrained(folder)
    print(type(model).from_pretrained(folder)(**data).loss.item())
"""

_LIGHTNING = """\
import lightning, torch
from torch import nn
lightning.seed_everything(SEED)
class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(
            nn.Conv2d(1, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.Flatten(), nn.Dropout(0.2), nn.Linear(64, 3)
        )
    def training_step(self, batch, index):
        loss = nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.log("loss", loss, on_epoch=True)
        return loss
    def validation_step(self, batch, index):
        self.log("accuracy", (self.net(batch[0]).argmax(1) == batch[1]).float().mean())
    def configure_optimizers(self):
        optimizer = torch.optim.Adam(self.parameters(), 1e-2)
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]
data = torch.utils.data.TensorDataset(torch.randn(64, 1, 6, 6), torch.randint(3, (64,)))
lightning.Trainer(
    max_epochs=2, accelerator="cpu", logger=False, enable_checkpointing=False, enable_progress_bar=False,
    accumulate_grad_batches=2, gradient_clip_val=1.0,
).fit(Classifier(), torch.utils.data.DataLoader(data, 8, shuffle=True), torch.utils.data.DataLoader(data, 32))
"""
_FLAX = """\
import flax.linen as nn, jax, numpy as np, optax
from flax.training.train_state import TrainState
class Decoder(nn.Module):
    @nn.compact
    def __call__(self, tokens, train):
        x = nn.Embed(20, 8)(tokens)
        x = x + nn.SelfAttention(2)(nn.LayerNorm()(x), mask=nn.make_causal_mask(tokens))
        return nn.Dense(20)(nn.Dropout(0.1, deterministic=not train)(nn.gelu(x)))
model, key, data = Decoder(), jax.random.key(SEED), np.random.default_rng(SEED).integers(0, 20, (9, 4, 9))
key, first = jax.random.split(key)
weights = jax.jit(model.init, static_argnums=2)(first, data[0, :, :-1], False)["params"]
schedule = optax.warmup_cosine_decay_schedule(0, 1e-2, 2, 20)
optimizer = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(schedule))
state = TrainState.create(apply_fn=model.apply, params=weights, tx=optimizer)
def loss_of(weights, tokens, key=None):
    rngs = {} if key is None else {"dropout": key}
    logits = model.apply({"params": weights}, tokens[:, :-1], key is not None, rngs=rngs)
    return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()
@jax.jit
def train(state, tokens, key):
    loss, gradients = jax.value_and_grad(loss_of)(state.params, tokens, jax.random.fold_in(key, state.step))
    return state.apply_gradients(grads=gradients), loss
evaluate = jax.jit(loss_of)
for step in range(8):
    state, loss = train(state, data[step], key)
    if step % 4 == 3:
        print(float(loss), float(evaluate(state.params, data[8])))
"""
_NNX = """\
import numpy as np, optax
from flax import nnx
class Net(nnx.Module):
    def __init__(self, rngs):
        self.first, self.last = nnx.Linear(6, 8, rngs=rngs), nnx.Linear(8, 1, rngs=rngs)
        self.norm, self.dropout = nnx.BatchNorm(8, rngs=rngs), nnx.Dropout(0.2, rngs=rngs)
    def __call__(self, x):
        return self.last(self.dropout(nnx.relu(self.norm(self.first(x)))))[:, 0]
model, data = Net(nnx.Rngs(SEED)), np.random.default_rng(SEED).normal(size=(9, 16, 6)).astype("float32")
optimizer = nnx.Optimizer(model, optax.adam(1e-2), wrt=nnx.Param)
@nnx.jit
def train(model, optimizer, x):
    loss, gradients = nnx.value_and_grad(lambda model: optax.l2_loss(model(x), x.sum(1)).mean())(model)
    optimizer.update(model, gradients)
    return loss
for step in range(8):
    print(float(train(model, optimizer, data[step])))
model.eval()
print(float(model(data[8]).mean()))
"""
_KERAS = """\
import keras, numpy as np
from keras import layers
keras.utils.set_random_seed(SEED)
{model}
model.compile("adam", {loss!r}, metrics=["accuracy"])
model.fit(x, y, batch_size=8, epochs=2, validation_split=0.2, verbose=0)
print(model.predict(x[:4], verbose=0).shape)
"""
_KERAS_IMAGES = """\
x, y = np.random.rand(40, 6, 6, 1).astype("float32"), np.random.randint(3, size=40)
model = keras.Sequential([
    keras.Input((6, 6, 1)), layers.Conv2D(4, 3, activation="relu"), layers.BatchNormalization(), layers.Flatten(),
    layers.Dropout(0.2), layers.Dense(3, activation="softmax"),
])"""
_KERAS_TEXT = """\
x, y = np.random.randint(20, size=(40, 4)), np.random.randint(2, size=40)
model = keras.Sequential([
    keras.Input((4,), dtype="int32"), layers.Embedding(20, 4), layers.GRU(4), layers.Dense(1, activation="sigmoid"),
])"""


def _transformer(name, model, trains):
    return Program(name, "peft" if model == "lora" else "transformers", _HEAD + _MODELS[model] + trains)


PROGRAMS = [
    *(_transformer(f"{model}-trainer", model, _TRAINER.format(options="")) for model in _MODELS),
    *(_transformer(f"{model}-loop", model, _LOOP) for model in ("bert", "t5", "vit", "whisper", "lora")),
    _transformer("gpt2-loop-generate-reload", "gpt2", _LOOP + _GENERATE + _RELOAD),
    _transformer(
        "gpt2-accumulated-checkpointed-bfloat16",
        "gpt2",
        _TRAINER.format(options="gradient_accumulation_steps=2, gradient_checkpointing=True, bf16=True"),
    ),
    Program("lightning", "lightning", _LIGHTNING),
    Program("flax-linen", "flax", _FLAX),
    Program("flax-nnx", "flax", _NNX),
    Program("keras-images", "tensorflow", _KERAS.format(model=_KERAS_IMAGES, loss="sparse_categorical_crossentropy")),
    Program("keras-text", "tensorflow", _KERAS.format(model=_KERAS_TEXT, loss="binary_crossentropy")),
]
