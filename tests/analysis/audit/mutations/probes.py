"""Programs for label-shift, future-leak and samples-mix. Those with no mutation are correct, but look faulty."""

from textwrap import dedent

from tests.analysis.audit.mutations.planting import Mutation, Program

TORCH = """
import math, torch
import torch.nn.functional as F
from torch import nn
torch.manual_seed(SEED)
corpus = torch.randint(1, 30, (3, 6, 13))
signals, classes = torch.randn(3, 6, 10, 3), torch.randint(4, (3, 6))

def train(layers, loss_of, *data):
    optimizer = torch.optim.SGD(nn.ModuleList(layers).parameters(), lr=0.1)
    for batch in zip(*data):
        loss = loss_of(*batch)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
"""
JAX = """
import jax, jax.numpy as jnp, numpy as np
random = np.random.default_rng(SEED)
corpus = random.integers(1, 30, (3, 6, 13)).astype("int32")
signals, classes = random.normal(size=(3, 6, 10, 3)).astype("float32"), random.integers(4, size=(3, 6)).astype("int32")

def cross_entropy(logits, labels):
    return -jnp.take_along_axis(jax.nn.log_softmax(logits), labels[..., None], -1)[..., 0]

def train(shapes, loss_of, *data, jit=jax.jit):
    weights = {name: jnp.asarray(0.3 * random.normal(size=shape), "float32") for name, shape in shapes.items()}
    @jit
    def step(weights, *batch):
        loss, gradients = jax.value_and_grad(loss_of)(weights, *batch)
        return jax.tree.map(lambda weight, gradient: weight - 0.1 * gradient, weights, gradients), loss
    for batch in zip(*data):
        weights, loss = step(weights, *map(jnp.asarray, batch))
"""
TENSORFLOW = """
import keras, numpy as np, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(SEED)
random = np.random.default_rng(SEED)
corpus = random.integers(1, 30, (3, 6, 13)).astype("int32")
signals, classes = random.normal(size=(3, 6, 10, 3)).astype("float32"), random.integers(4, size=(3, 6)).astype("int32")
cross_entropy = keras.losses.SparseCategoricalCrossentropy(from_logits=True)

def train(loss_of, *data, compile=tf.function):
    @compile
    def step(*batch):
        with tf.GradientTape() as tape:
            loss = loss_of(*batch)
        for weight, gradient in zip(tape.watched_variables(), tape.gradient(loss, tape.watched_variables())):
            weight.assign_sub(0.1 * tf.convert_to_tensor(gradient))
        return loss
    for batch in zip(*data):
        step(*map(tf.constant, batch))

def variable(*shape):
    return tf.Variable(0.3 * random.normal(size=shape).astype("float32"))
"""
_PRELUDES = {"torch": TORCH, "jax": JAX, "tensorflow": TENSORFLOW}
PROGRAMS = []


def add(name, framework, text, *mutations):
    PROGRAMS.append(Program(f"{framework} {name}", framework, _PRELUDES[framework] + dedent(text), mutations))


def shift(old, new, *also):
    return Mutation("label-shift", old, f"{new}  # origin", also)


def leak(old, new, *also):
    return Mutation("future-leak", old, f"{new}  # origin", also)


def mix(old, new, *also):
    return Mutation("samples-mix", old, f"{new}  # origin", also)


add(
    "decoder with its own attention and loss",
    "torch",
    """
    embed, qkv, head = nn.Embedding(30, 16), nn.Linear(16, 48), nn.Linear(16, 30)
    def loss_of(tokens):
        x = F.dropout(embed(tokens), 0.1)
        q, k, v = (part.view(6, 13, 2, 8).transpose(1, 2) for part in qkv(x).chunk(3, -1))
        hidden = torch.ones(13, 13).triu(1).bool()
        weights = (q @ k.transpose(-1, -2) / 3).masked_fill(hidden, -1e9).softmax(-1)
        x = x + (F.dropout(weights, 0.1) @ v).transpose(1, 2).reshape(6, 13, 16)
        scores = head(x).log_softmax(-1)
        return -scores[:, :-1].gather(-1, tokens[:, 1:, None]).mean()
    train([embed, qkv, head], loss_of, corpus)
    """,
    shift(
        "scores[:, :-1].gather(-1, tokens[:, 1:, None]).mean()", "scores[:, 1:].gather(-1, tokens[:, 1:, None]).mean()"
    ),
    shift(
        "scores[:, :-1].gather(-1, tokens[:, 1:, None]).mean()", "scores[:, 1:].gather(-1, tokens[:, :-1, None]).mean()"
    ),
    leak("triu(1).bool()", "triu(2).bool()", "masked_fill"),
    leak(".masked_fill(hidden, -1e9).softmax(-1)", ".softmax(-1).masked_fill(hidden, 0)"),
    mix("@ v).transpose(1, 2).reshape(6, 13, 16)", "@ v).transpose(1, 2).reshape(13, 6, 16).transpose(0, 1)"),
)
add(
    "transformer layer for next tokens",
    "torch",
    """
    embed, head = nn.Embedding(30, 16), nn.Linear(16, 30)
    layer = nn.TransformerEncoderLayer(16, 2, 32, batch_first=True)
    def loss_of(tokens):
        x = embed(tokens[:, :-1])
        x = layer(x, nn.Transformer.generate_square_subsequent_mask(x.shape[1 - (not layer.self_attn.batch_first)]))
        return F.cross_entropy(head(x).transpose(1, 2), tokens[:, 1:])
    train([embed, layer, head], loss_of, corpus)
    """,
    leak("x = layer(x, nn.Transformer", "x = layer(x)  # nn.Transformer"),
    shift("tokens[:, 1:])", "tokens[:, :-1])"),
    mix("32, batch_first=True)", "32)", "x = layer(x"),
)
add(
    "sequence-first LSTM for next tokens",
    "torch",
    """
    embed, rnn, head = nn.Embedding(30, 16), nn.LSTM(16, 16), nn.LazyLinear(30)
    def loss_of(tokens):
        tokens = tokens.t().contiguous()
        hidden, _ = rnn(embed(tokens[:-1]))
        return F.cross_entropy(head(hidden).view(-1, 30), tokens[1:].view(-1))
    head(rnn(torch.zeros(1, 1, 16))[0])
    train([embed, rnn, head], loss_of, corpus)
    """,
    shift("tokens[1:].view(-1))", "tokens[:-1].view(-1))"),
    leak("nn.LSTM(16, 16), nn.LazyLinear(30)", "nn.LSTM(16, 16, bidirectional=True), nn.LazyLinear(30)", "= rnn("),
)
add(
    "causal convolution with batch norm",
    "torch",
    """
    embed, conv, norm, head = nn.Embedding(30, 16), nn.Conv1d(16, 16, 3), nn.BatchNorm1d(16), nn.Conv1d(16, 30, 1)
    def loss_of(tokens):
        x = embed(tokens[:, :-1]).transpose(1, 2)
        x = conv(F.pad(x, (2, 0)))
        return F.cross_entropy(head(norm(x).relu()), tokens[:, 1:])
    train([embed, conv, norm, head], loss_of, corpus)
    """,
    leak("(2, 0)))", "(1, 1)))"),
    leak("conv(F.pad(x, (2, 0)))", "conv(F.pad(x, (2, 0))) + x.mean(2, keepdim=True)"),
)
add(
    "GPT-2 that shifts its own labels",
    "torch",
    """
    from transformers import GPT2Config, GPT2LMHeadModel
    model = GPT2LMHeadModel(GPT2Config(vocab_size=30, n_embd=16, n_layer=2, n_head=2, bos_token_id=0, eos_token_id=0))
    def loss_of(tokens):
        return model(tokens, labels=tokens).loss
    train([model], loss_of, corpus)
    """,
    shift("model(tokens, labels=tokens).loss", "model(tokens[:, :-1], labels=tokens[:, 1:]).loss"),
)
add(
    "recurrent classifier",
    "torch",
    """
    project, norm, head = nn.Linear(3, 8), nn.BatchNorm1d(10), nn.Linear(8, 4)
    rnn = nn.GRU(8, 8, batch_first=True)
    def loss_of(x, y):
        x = F.dropout(norm(project(x)), 0.1)
        hidden, _ = rnn(x)
        return F.nll_loss(head(hidden[:, -1]).log_softmax(1), y)
    train([project, norm, rnn, head], loss_of, signals, classes)
    """,
    mix("nn.GRU(8, 8, batch_first=True)", "nn.GRU(8, 8)", "= rnn("),
    mix("log_softmax(1), y)", "log_softmax(0), y)"),
)
add(
    "sequence-first regressor",
    "torch",
    """
    rnn, score, head = nn.LSTM(3, 8), nn.Linear(8, 1, bias=False), nn.Linear(8, 1)
    def loss_of(x, y):
        hidden, _ = rnn(x.transpose(0, 1))
        hidden = hidden.transpose(0, 1)
        weights = score(hidden).softmax(1)
        return F.mse_loss(head((weights * hidden).sum(1))[:, 0], y.float())
    train([rnn, score, head], loss_of, signals, classes)
    """,
    mix("rnn(x.transpose(0, 1))", "rnn(x.view(10, 6, 3))"),
    mix("hidden.transpose(0, 1)", "hidden.reshape(6, 10, 8)"),
    mix("softmax(1)", "softmax(0)"),
)
add(
    "tagger whose batches come sequence first",
    "torch",
    """
    layer, project, head = nn.TransformerEncoderLayer(8, 2, 16), nn.Linear(3, 8), nn.Linear(8, 4)
    def loss_of(x, y):
        return F.cross_entropy(head(layer(project(x))).flatten(0, 1), y.flatten())
    train([layer, project, head], loss_of, torch.randn(3, 10, 6, 3), torch.randint(4, (3, 10, 6)))
    """,
)
add(
    "encoder-decoder that copies",
    "torch",
    """
    embed, model, head = nn.Embedding(30, 8), nn.Transformer(8, 2, 1, 1, 16, batch_first=True), nn.Linear(8, 30)
    def loss_of(tokens):
        mask = nn.Transformer.generate_square_subsequent_mask(12)
        hidden = model(embed(tokens), embed(tokens[:, :-1]), tgt_mask=mask)
        return F.cross_entropy(head(hidden).flatten(0, 1), tokens[:, 1:].flatten())
    train([embed, model, head], loss_of, corpus)
    """,
    leak(", tgt_mask=mask)", ")"),
)
add(
    "prefix model",
    "torch",
    """
    embed, qkv, head = nn.Embedding(30, 8), nn.Linear(8, 24), nn.Linear(8, 30)
    def loss_of(tokens):
        x, places = embed(tokens[:, :-1]), torch.arange(12)
        seen = (places[:, None] >= places) | (places < 10)
        x = x + F.scaled_dot_product_attention(*qkv(x).chunk(3, -1), seen)
        losses = F.cross_entropy(head(x).transpose(1, 2), tokens[:, 1:], reduction="none")
        return (losses * (places >= 9)).sum() / 18
    train([embed, qkv, head], loss_of, corpus)
    """,
    leak("places >= 9)).sum() / 18", "places >= 0)).mean()", "scaled_dot_product"),
)
add(
    "masked model and autoencoder",
    "torch",
    """
    embed, head = nn.Embedding(30, 8), nn.Linear(8, 30)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    def loss_of(tokens):
        is_hidden = torch.rand(tokens.shape) < 0.3
        masked = head(layer(embed(tokens.masked_fill(is_hidden, 0)))).transpose(1, 2)
        copied = head(layer(embed(tokens))[:, 1:]).transpose(1, 2)
        return F.cross_entropy(masked, tokens.masked_fill(~is_hidden, -100)) + F.cross_entropy(copied, tokens[:, 1:])
    train([embed, layer, head], loss_of, corpus)
    """,
)
add(
    "heads for the next two tokens, and a backward model",
    "torch",
    """
    embed, rnn, head = nn.Embedding(30, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 90)
    def loss_of(tokens):
        first, second, _ = head(rnn(embed(tokens))[0]).transpose(1, 2).chunk(3, 1)
        back = head(rnn(embed(tokens).flip(1))[0].flip(1)).transpose(1, 2)[:, 60:]
        loss = F.cross_entropy(second[..., :-2], tokens[:, 2:]) + F.cross_entropy(back[..., 1:], tokens[:, :-1])
        return loss + F.cross_entropy(first[..., :-1], tokens[:, 1:])
    train([embed, rnn, head], loss_of, corpus)
    """,
)
add(
    "contrastive loss",
    "torch",
    """
    encode = nn.Linear(3, 8)
    def loss_of(x):
        left, right = (F.normalize(encode(x + 0.1 * torch.randn_like(x)), dim=-1) for _ in range(2))
        scores = torch.einsum("aic,bjc->abij", left, right).amax(-1).sum(-1)
        return F.cross_entropy(scores, torch.arange(6)) + F.cross_entropy(scores.T, torch.arange(6))
    train([encode], loss_of, signals)
    """,
)
add(
    "mixup and its own batch norm",
    "torch",
    """
    project, head = nn.Linear(3, 8), nn.Linear(8, 4)
    def loss_of(x, y):
        order = torch.randperm(6)
        hidden = project(0.8 * x + 0.2 * x[order])
        hidden = (hidden - hidden.mean((0, 1))) / hidden.std((0, 1))
        logits = head((0.7 * hidden + 0.3 * hidden.flip(0)).relu().mean(1))
        return 0.6 * F.cross_entropy(logits, y) + 0.4 * F.cross_entropy(logits, y[order])
    train([project, head], loss_of, signals, classes)
    """,
)
add(
    "experts with little room",
    "torch",
    """
    embed, gate, head = nn.Embedding(30, 8), nn.Linear(8, 3), nn.Linear(8, 30)
    experts = [nn.Linear(8, 8) for _ in range(3)]
    def loss_of(tokens):
        x = embed(tokens[:, :-1]).cumsum(1).flatten(0, 1)
        shares, choices = gate(x).softmax(-1).max(-1)
        out = x.clone()
        for number, expert in enumerate(experts):
            taken = (choices == number).nonzero()[:15, 0]
            out[taken] += shares[taken, None] * expert(x[taken])
        return F.cross_entropy(head(out), tokens[:, 1:].flatten())
    train([embed, gate, head, *experts], loss_of, corpus)
    """,
    shift("tokens[:, 1:].flatten())", "tokens[:, :-1].flatten())"),
)
add(
    "graph of sensors, and one unbatched sequence",
    "torch",
    """
    project, rnn, head = nn.Linear(3, 8), nn.GRU(8, 8), nn.Linear(8, 4)
    def loss_of(x, y):
        hidden, neighbours = project(x), torch.randint(6, (12,))
        hidden = hidden.index_add(0, neighbours.flip(0), hidden[neighbours])
        nodes = hidden[neighbours].view(6, 2, 10, 8).mean((1, 2))
        frames, _ = rnn(project(x).mean(1))
        return F.cross_entropy(head(frames), y) + F.cross_entropy(head(nodes), y)
    train([project, rnn, head], loss_of, signals, classes)
    """,
)
add(
    "model that delays its own input",
    "torch",
    """
    embed, rnn, head = nn.Embedding(30, 8), nn.LSTM(8, 8, batch_first=True), nn.Linear(8, 30)
    def loss_of(tokens):
        logits = head(rnn(F.pad(embed(tokens), (0, 0, 1, -1)))[0])
        return F.cross_entropy(logits.transpose(1, 2), tokens)
    train([embed, rnn, head], loss_of, corpus)
    """,
    shift("(logits.transpose(1, 2), tokens)", "(logits[:, :-1].transpose(1, 2), tokens[:, 1:])"),
)
add(
    "autoencoder of sentences",
    "torch",
    """
    embed, head = nn.Embedding(30, 13), nn.Linear(13, 30)
    encoder, decoder = nn.GRU(13, 13, batch_first=True), nn.GRU(13, 13, batch_first=True)
    def loss_of(tokens):
        x = embed(tokens)
        hidden, _ = decoder(x[:, :-1], encoder(x)[1])
        return F.cross_entropy(head(hidden).transpose(1, 2), tokens[:, 1:])
    train([embed, encoder, decoder, head], loss_of, corpus)
    """,
)
add(
    "two-layer GRU with a cell of its own, in bfloat16",
    "torch",
    """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.cell = nn.Embedding(30, 8), nn.Linear(16, 8)
            self.rnn = nn.GRU(8, 8, 2, batch_first=True, dropout=0.1)
            self.head = nn.Linear(8 + 8 * self.rnn.bidirectional, 30, bias=False)
        def forward(self, inputs):
            state, states = torch.zeros(6, 8), torch.empty(6, 12, 8)
            for step in range(12):
                state = states[:, step] = self.cell(torch.cat([state, self.embed(inputs[:, step])], 1)).tanh()
            return self.head(self.rnn(states)[0])
    model = Model()
    @torch.autocast("cpu")
    def loss_of(tokens):
        inputs, targets = tokens[:, :-1], tokens[:, 1:]
        return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())
    train([model], loss_of, corpus)
    """,
    leak("dropout=0.1)", "dropout=0.1, bidirectional=True)", "self.rnn(states"),
    shift("tokens[:, :-1], tokens[:, 1:]", "tokens[:, 1:], tokens[:, :-1]"),
)
add(
    "Llama with padding and checkpoints",
    "torch",
    """
    from transformers import LlamaConfig, LlamaForCausalLM
    sizes = dict(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    model = LlamaForCausalLM(LlamaConfig(vocab_size=30, use_cache=False, **sizes))
    model.gradient_checkpointing_enable()
    def loss_of(tokens):
        is_real = torch.arange(13) < torch.tensor([13, 9, 7, 12, 10, 6])[:, None]
        labels = tokens.masked_fill(~is_real, -100)
        return model(tokens * is_real, attention_mask=is_real.long(), labels=labels).loss
    train([model], loss_of, corpus)
    """,
    shift("labels=labels).loss", "labels=F.pad(labels[:, 1:], (0, 1), value=-100)).loss"),
)
add(
    "classifier of tokens, with attention and two directions",
    "torch",
    """
    embed, rnn, head = nn.Embedding(30, 8), nn.LSTM(8, 4, batch_first=True, bidirectional=True), nn.Linear(8, 4)
    attention = nn.MultiheadAttention(8, 2, batch_first=True)
    def loss_of(tokens, y):
        x = embed(tokens)
        x = x + attention(x, x, x)[0]
        _, (last, _) = rnn(x)
        return F.cross_entropy(head(last.transpose(0, 1).flatten(1)), y)
    train([embed, attention, rnn, head], loss_of, corpus, classes)
    """,
    mix("2, batch_first=True)", "2)", "attention(x"),
    mix("last.transpose(0, 1).flatten(1)), y)", "last.view(6, -1)), y)"),
)
add(
    "tagger of signals that are made from their tags",
    "torch",
    """
    centres, rnn, head = torch.randn(30, 3), nn.GRU(3, 8, batch_first=True), nn.Linear(8, 30)
    def loss_of(tags):
        hidden, _ = rnn(centres[tags] + torch.randn(6, 13, 3))
        return F.cross_entropy(head(hidden).transpose(1, 2), tags)
    train([rnn, head], loss_of, corpus)
    """,
)
add(
    "masked model that predicts as many tokens as a row has",
    "torch",
    """
    embed, head = nn.Embedding(30, 8), nn.Linear(8, 30)
    layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
    def loss_of(tokens):
        is_hidden = (torch.arange(78) % 6 == 0).view(6, 13)
        return F.cross_entropy(head(layer(embed(tokens.masked_fill(is_hidden, 0)))[is_hidden]), tokens[is_hidden])
    train([embed, layer, head], loss_of, corpus)
    """,
)

_JAX_DECODER = """
    def loss_of(w, tokens):
        x = w["embed"][tokens[:, :-1]]
        scores = jnp.einsum("btc,bsc->bts", x @ w["q"], x)
        shares = jax.nn.softmax(jnp.where(jnp.tri(12, dtype=bool), scores, -1e9))
        logits = (x + shares @ x) @ w["head"]
        return -(jax.nn.one_hot(tokens[:, 1:], 30) * jax.nn.log_softmax(logits)).sum(-1).mean()
    train({"embed": (30, 8), "q": (8, 8), "head": (8, 30)}, loss_of, corpus%s)
"""
for _name, _option in (("decoder", ""), ("decoder with no jit", ", jit=lambda step: step")):
    add(
        _name,
        "jax",
        _JAX_DECODER % _option,
        leak("jnp.where(jnp.tri(12, dtype=bool), scores, -1e9))", "scores)"),
        Mutation("label-shift", "one_hot(tokens[:, 1:]", "one_hot(tokens[:, :-1]", ["one_hot"]),
    )
add(
    "scanned recurrence for next tokens",
    "jax",
    """
    def loss_of(w, tokens):
        def cell(state, token):
            state = jnp.tanh(state @ w["state"] + w["embed"][token])
            return state, state
        _, states = jax.lax.scan(cell, jnp.zeros((6, 8)), tokens.T)
        logits = states.swapaxes(0, 1) @ w["head"]
        return cross_entropy(logits[:, :-1], tokens[:, 1:]).mean()
    train({"embed": (30, 8), "state": (8, 8), "head": (8, 30)}, loss_of, corpus)
    """,
    shift("(logits[:, :-1], tokens[:, 1:]).mean()", "(logits[:, :-2], tokens[:, 1:][:, 1:]).mean()", "take_along_axis"),
    leak("tokens.T)", "tokens.T, reverse=True)"),
    mix('states.swapaxes(0, 1) @ w["head"]', 'states.reshape(6, 13, 8) @ w["head"]'),
)
add(
    "classifier with its own batch norm",
    "jax",
    """
    def loss_of(w, x, y):
        x = x @ w["project"]
        x = (x - x.mean((0, 1))) / jnp.sqrt(x.var((0, 1)) + 1e-5)
        steps = x.transpose(1, 0, 2)
        state, _ = jax.lax.scan(lambda state, row: (jnp.tanh(state @ w["state"] + row), None), steps[0], steps[1:])
        scores = jax.nn.log_softmax(state @ w["head"], axis=1)
        return -scores[jnp.arange(6), y].mean()
    train({"project": (3, 8), "state": (8, 8), "head": (8, 4)}, loss_of, signals, classes)
    """,
    mix("x.transpose(1, 0, 2)", "x.reshape(10, 6, 8)"),
    mix("axis=1)", "axis=0)"),
)
add(
    "encoder, prefix and decoder",
    "jax",
    """
    def attend(w, x, memory, seen=True):
        return x + jax.nn.softmax(jnp.where(seen, x @ w["q"] @ memory.swapaxes(1, 2), -1e9)) @ memory
    def loss_of(w, tokens):
        source, x, places = w["embed"][tokens[:, 1:]], w["embed"][tokens[:, :-1]], jnp.arange(12)
        encoded = attend(w, source, source)
        prefixed = attend(w, x, x, (places[:, None] >= places) | (places < 10))
        decoded = attend(w, attend(w, x, x, places[:, None] >= places), encoded)
        losses = [cross_entropy(hidden @ w["head"], tokens[:, 1:]) for hidden in (encoded, prefixed, decoded)]
        return losses[0].mean() + (losses[1] * (places >= 9)).mean() + losses[2].mean()
    train({"embed": (30, 8), "q": (8, 8), "head": (8, 30)}, loss_of, corpus)
    """,
)
add(
    "mixup, experts and a contrastive loss",
    "jax",
    """
    def loss_of(w, x, y):
        hidden = (x @ w["project"]).mean(1)
        gates = jax.nn.softmax(hidden @ w["gate"])
        chosen = jax.nn.one_hot(gates.argmax(-1), 2)
        kept = gates * chosen * (chosen.cumsum(0) <= 2)
        hidden = hidden + jnp.einsum("be,bc,ecd->bd", kept, hidden, w["experts"])
        mixed = 0.7 * hidden + 0.3 * hidden[::-1]
        return cross_entropy(mixed @ w["head"], y).mean() + cross_entropy(hidden @ mixed.T, jnp.arange(6)).mean()
    train({"project": (3, 8), "gate": (8, 2), "experts": (2, 8, 8), "head": (8, 4)}, loss_of, signals, classes)
    """,
)

add(
    "Keras decoder",
    "tensorflow",
    """
    tokens = keras.Input((12,), dtype="int32")
    x = layers.Dropout(0.1)(layers.Embedding(30, 8)(tokens))
    x = x + layers.MultiHeadAttention(2, 4, dropout=0.1)(x, x, use_causal_mask=True)
    model = keras.Model(tokens, layers.Dense(30)(layers.LayerNormalization()(x)))
    model.compile("sgd", cross_entropy, jit_compile=False)
    rows = corpus.reshape(-1, 13)
    model.fit(rows[:, :-1], rows[:, 1:], batch_size=6, verbose=0)
    """,
    leak(", use_causal_mask=True)", ")", "model.fit"),
    shift("rows[:, 1:], batch_size=6, verbose=0)", "rows[:, :-1], batch_size=6, verbose=0)"),
)
add(
    "Keras recurrent classifier with batch norm",
    "tensorflow",
    """
    class Classifier(keras.Model):
        def __init__(self):
            super().__init__()
            self.conv, self.norm = layers.Conv1D(8, 1), layers.BatchNormalization()
            self.rnn, self.head = layers.GRU(8), layers.Dense(4)
        def call(self, x, training=False):
            x = tf.transpose(self.norm(self.conv(x), training=training), (1, 0, 2))
            x = tf.transpose(x, (1, 0, 2))
            return self.head(self.rnn(x))
    model = Classifier()
    model.compile("sgd", cross_entropy, jit_compile=False)
    model.fit(signals.reshape(-1, 10, 3), classes.ravel(), batch_size=6, verbose=0)
    """,
    mix("x = tf.transpose(x, (1, 0, 2))", "x = tf.reshape(x, (-1, 10, 8))"),
)
add(
    "eager decoder",
    "tensorflow",
    """
    embed, query, head = variable(30, 8), variable(8, 8), variable(8, 30)
    def loss_of(tokens):
        x = tf.nn.embedding_lookup(embed, tokens[:, :-1])
        scores = tf.matmul(x @ query, x, transpose_b=True)
        shares = tf.nn.softmax(scores - 1e9 * (1 - tf.linalg.band_part(tf.ones((12, 12)), -1, 0)))
        logits = (x + tf.nn.dropout(shares, 0.1) @ x) @ head
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(tokens[:, 1:], logits))
    train(loss_of, corpus, compile=lambda step: step)
    """,
    leak("-1, 0)))", "0, -1)))"),
    shift("(tokens[:, 1:], logits))", "(tokens[:, :-1], logits))"),
)
add(
    "attention pooling",
    "tensorflow",
    """
    project, score, head = variable(3, 8), variable(8, 1), variable(8, 1)
    def loss_of(x, y):
        hidden = tf.tanh(x @ project)
        shares = tf.nn.softmax(hidden @ score, axis=1)
        return tf.reduce_mean(((tf.reduce_sum(shares * hidden, 1) @ head)[:, 0] - tf.cast(y, "float32")) ** 2)
    train(loss_of, signals, classes)
    """,
    mix("axis=1)", "axis=0)"),
)
add(
    "sequence-first encoder, prefix and decoder",
    "tensorflow",
    """
    embed, query, head = variable(30, 8), variable(8, 8), variable(8, 30)
    def attend(x, memory, seen=True):
        shares = tf.nn.softmax(tf.where(seen, tf.einsum("tbc,sbc->bts", x @ query, memory), -1e9))
        return x + tf.einsum("bts,sbc->tbc", shares, memory)
    def loss_of(tokens):
        source, x, places = tf.gather(embed, tokens[1:]), tf.gather(embed, tokens[:-1]), tf.range(12)
        encoded = attend(source, source)
        prefixed = attend(x, x, (places[:, None] >= places) | (places < 10))
        decoded = attend(attend(x, x, places[:, None] >= places), encoded)
        counted = tf.cast(places >= 9, "float32")[:, None] * tf.ones(6)
        loss = cross_entropy(tokens[1:], encoded @ head) + cross_entropy(tokens[1:], decoded @ head)
        return loss + cross_entropy(tokens[1:], prefixed @ head, counted)
    train(loss_of, corpus.transpose(0, 2, 1))
    """,
)
add(
    "mixup, experts and a contrastive loss",
    "tensorflow",
    """
    project, gate, experts, head = variable(3, 8), variable(8, 2), variable(2, 8, 8), variable(8, 4)
    def loss_of(x, y):
        hidden = tf.reduce_mean(x @ project, 1)
        gates = tf.nn.softmax(hidden @ gate)
        chosen = tf.one_hot(tf.argmax(gates, -1), 2)
        kept = gates * chosen * tf.cast(tf.cumsum(chosen) <= 2, "float32")
        hidden += tf.einsum("be,bc,ecd->bd", kept, hidden, experts)
        mixed = 0.7 * hidden + 0.3 * hidden[::-1]
        return cross_entropy(y, mixed @ head) + cross_entropy(tf.range(6), tf.matmul(hidden, mixed, transpose_b=True))
    train(loss_of, signals, classes)
    """,
)
