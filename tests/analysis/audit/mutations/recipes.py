"""Correct versions of well-known training recipes, written apart from the rules. Each does several unusual things."""

from tests.analysis.audit.mutations.planting import Program

_TORCH = """\
import copy, math, torch, torch.nn.functional as F
from torch import nn
torch.manual_seed(SEED)
def mlp(first, last):
    return nn.Sequential(nn.Linear(first, 16), nn.ReLU(), nn.Linear(16, last))
"""
_TORCH_RECIPES = {
    "wasserstein-gan": """
make, judge = mlp(4, 6), mlp(6, 1)
makers, judges = (torch.optim.Adam(net.parameters(), 1e-3) for net in (make, judge))
for step in range(12):
    real, fake = torch.randn(8, 6), make(torch.randn(8, 4)).detach()
    between = torch.lerp(real, fake, torch.rand(8, 1)).requires_grad_()
    (slope,) = torch.autograd.grad(judge(between).sum(), between, create_graph=True)
    judges.zero_grad()
    (judge(fake).mean() - judge(real).mean() + (slope.norm(dim=1) - 1).square().mean()).backward()
    judges.step()
    if step % 3 == 2:
        makers.zero_grad()
        (-judge(make(torch.randn(8, 4))).mean()).backward()
        makers.step()
""",
    "q-learning": """
online = mlp(4, 3)
target, optimizer = copy.deepcopy(online), torch.optim.RMSprop(online.parameters(), 1e-3)
states, actions, rewards = torch.randn(65, 4), torch.randint(3, (64, 1)), torch.randn(64)
for step in range(10):
    with torch.no_grad():
        actions[step] = online(states[step : step + 1]).argmax()
    rows = torch.randint(64, (8,))
    wanted = rewards[rows] + 0.9 * target(states[rows + 1]).max(1).values.detach()
    loss = F.smooth_l1_loss(online(states[rows]).gather(1, actions[rows]), wanted.unsqueeze(1))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 4 == 3:
        target.load_state_dict(online.state_dict())
""",
    "policy-gradient": """
policy = nn.Sequential(nn.Linear(4, 16), nn.Dropout(0.3), nn.ReLU(), nn.Linear(16, 2), nn.Softmax(-1))
optimizer = torch.optim.Adam(policy.parameters(), 1e-2)
for episode in range(5):
    chosen = []
    for _ in range(4):
        choice = torch.distributions.Categorical(policy(torch.randn(1, 4)))
        action = choice.sample()
        chosen.append(choice.log_prob(action))
        action.item()
    optimizer.zero_grad()
    (-torch.cat(chosen) * torch.randn(4)).sum().backward()
    optimizer.step()
""",
    "mean-teacher": """
student = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Dropout(0.1), nn.Linear(8, 3))
teacher, optimizer = copy.deepcopy(student), torch.optim.SGD(student.parameters(), 0.1, momentum=0.9)
for step in range(8):
    x = torch.randn(8, 6)
    with torch.no_grad():
        soft = (teacher(x + 0.1 * torch.randn_like(x)) / 2).softmax(-1)
    logits = student(x)
    loss = F.kl_div(F.log_softmax(logits / 2, -1), soft, reduction="batchmean") + F.cross_entropy(logits, soft)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    with torch.no_grad():
        for slow, fast in zip(teacher.parameters(), student.parameters()):
            slow.mul_(0.99).add_(fast, alpha=0.01)
""",
    "contrastive-towers": """
images, texts, scale = mlp(6, 8), nn.EmbeddingBag(20, 8), nn.Parameter(torch.tensor(2.0))
optimizer = torch.optim.AdamW([*images.parameters(), *texts.parameters(), scale], 1e-3)
for step in range(6):
    left, right = F.normalize(images(torch.randn(8, 6))), F.normalize(texts(torch.randint(20, (8, 8))))
    scores, pairs = scale.exp() * left @ right.T, torch.arange(8)
    optimizer.zero_grad()
    (F.cross_entropy(scores, pairs) + F.cross_entropy(scores.T, pairs)).backward()
    optimizer.step()
    scale.data.clamp_(0, 4.6)
""",
    "quantised-autoencoder": """
encode, decode, codes = mlp(6, 4), mlp(4, 6), nn.Embedding(8, 4)
optimizer = torch.optim.Adam([*encode.parameters(), *decode.parameters(), *codes.parameters()], 1e-3)
for step in range(6):
    x = torch.randint(256, (8, 6), dtype=torch.uint8).float() / 255
    z = encode(x)
    nearest = codes((z[:, None] - codes.weight[None]).square().sum(-1).argmin(1))
    made = decode(z + (nearest - z).detach()).sigmoid()
    loss = F.binary_cross_entropy(made, x) + F.mse_loss(nearest, z.detach()) + F.mse_loss(z, nearest.detach())
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
picture = (made.detach() * 255).to(torch.uint8).numpy()
""",
    "diffusion": """
model, kept = mlp(10, 6), torch.linspace(0.999, 0.98, 1000).cumprod(0)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
def denoise(x, time):
    angles = time[:, None].float() * torch.tensor([1.0, 0.01])
    return model(torch.cat([x, angles.sin(), angles.cos()], 1))
for step in range(6):
    x, noise, time = torch.rand(8, 6), torch.randn(8, 6), torch.randint(1000, (8,))
    with torch.autocast("cpu", torch.bfloat16):
        guess = denoise(kept[time, None].sqrt() * x + (1 - kept[time, None]).sqrt() * noise, time)
    optimizer.zero_grad()
    F.mse_loss(guess.float(), noise).backward()
    optimizer.step()
    if step % 3 == 2:
        with torch.no_grad():
            sample = torch.randn(2, 6, generator=torch.Generator().manual_seed(0))
            for time in (900, 500, 100):
                sample = sample - 0.1 * denoise(sample, torch.full((2,), time))
""",
    "routed-experts": """
class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.gate, self.experts = nn.Linear(6, 12), nn.ModuleList(nn.Linear(6, 3) for _ in range(12))
    def forward(self, x):
        weights, picks = self.gate(x).softmax(-1).topk(2)
        out = x.new_zeros(len(x), 3)
        for number, expert in enumerate(self.experts):
            rows, slots = torch.where(picks == number)
            if len(rows):
                out.index_add_(0, rows, weights[rows, slots, None] * expert(x[rows]))
        return out
model = Experts()
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(6):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(4, 6)), torch.randint(3, (4,))).backward()
    optimizer.step()
""",
    "time-first-language-model": """
class Words(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn, self.head = nn.Embedding(20, 8), nn.LSTM(8, 8, 2, dropout=0.2), nn.Linear(8, 20)
        self.head.weight = self.embed.weight
    def forward(self, tokens, state):
        hidden, state = self.rnn(self.embed(tokens), state)
        return F.log_softmax(self.head(hidden).view(-1, 20), 1), state
model, text, state = Words(), torch.randint(20, (49, 6)), None
for start in range(0, 48, 6):
    model.zero_grad()
    scores, state = model(text[start : start + 6], state)
    F.nll_loss(scores, text[start + 1 : start + 7].view(-1)).backward()
    state = tuple(part.detach() for part in state)
    nn.utils.clip_grad_norm_(model.parameters(), 0.25)
    for weight in model.parameters():
        weight.data.add_(weight.grad, alpha=-1.0)
model.eval()
with torch.no_grad():
    print(model(text[:6], None)[0].mean().item())
""",
    "copying-translator": """
class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(20, 8), nn.Linear(8, 20)
        self.core = nn.Transformer(8, 2, 1, 1, 16, batch_first=True)
    def forward(self, source, target):
        mask = nn.Transformer.generate_square_subsequent_mask(target.shape[1])
        return self.head(self.core(self.embed(source), self.embed(target), tgt_mask=mask))
model = Translator()
optimizer = torch.optim.Adam(model.parameters(), 1.0)
schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step * 1e-7)
for step in range(6):
    words = torch.randint(20, (4, 9))
    optimizer.zero_grad()
    F.cross_entropy(model(words, words[:, :-1]).transpose(1, 2), words[:, 1:], label_smoothing=0.1).backward()
    optimizer.step()
    schedule.step()
""",
    "graph-convolution": """
class Graph(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.last = nn.Linear(5, 8), nn.Linear(8, 3)
    def forward(self, x, edges):
        hidden = self.first(x)
        hidden = hidden.index_add(0, edges[0], hidden[edges[1]]).relu()
        return self.last((hidden + links @ hidden))
model, x, y = Graph(), torch.randn(12, 5), torch.randint(3, (12,))
edges, links = torch.randint(12, (2, 30)), torch.rand(12, 12)
optimizer = torch.optim.Adam(model.parameters(), 1e-2)
for step in range(6):
    optimizer.zero_grad()
    F.cross_entropy(model(x, edges)[:8], y[:8]).backward()
    optimizer.step()
""",
    "meta-learning": """
model = mlp(2, 1)
optimizer = torch.optim.Adam(model.parameters(), 1e-3)
for step in range(5):
    optimizer.zero_grad()
    for task in range(2):
        x, weights = torch.randn(8, 2), dict(model.named_parameters())
        slopes = torch.autograd.grad(F.mse_loss(model(x), x[:, :1]), list(weights.values()), create_graph=True)
        adapted = {name: weight - 0.1 * slope for (name, weight), slope in zip(weights.items(), slopes)}
        F.mse_loss(torch.func.functional_call(model, adapted, x), x[:, :1]).backward()
    optimizer.step()
""",
    "adversarial-training": """
model = mlp(6, 3)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for step in range(6):
    x, y = torch.randn(8, 6), torch.randint(3, (8,))
    nudge = torch.zeros_like(x, requires_grad=True)
    for _ in range(2):
        F.cross_entropy(model(x + nudge), y).backward()
        nudge.data.add_(0.01 * nudge.grad.sign())
        nudge.grad.zero_()
    optimizer.zero_grad()
    F.cross_entropy(model(x + nudge.detach()), y).backward()
    optimizer.step()
""",
    "optimised-input": """
features, picture, wanted = mlp(6, 4).eval(), torch.randn(1, 6, requires_grad=True), torch.randn(1, 4)
optimizer = torch.optim.LBFGS([picture], max_iter=3)
def closure():
    optimizer.zero_grad()
    loss = F.mse_loss(features(picture), wanted)
    loss.backward()
    return loss
for step in range(4):
    optimizer.step(closure)
""",
    "segmentation": """
model = nn.Sequential(nn.Conv2d(1, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU(), nn.Conv2d(4, 1, 1))
optimizer, scaler = torch.optim.Adam(model.parameters(), 1e-3), torch.amp.GradScaler("cpu")
total = 0
for step in range(8):
    x = torch.randn(6, 1, 6, 6)
    x = 0.7 * x + 0.3 * x[torch.randperm(6)]
    y, logits = (x > 0).float(), model(x)
    overlap = (logits.sigmoid() * y).sum() / (logits.sigmoid().sum() + y.sum())
    loss = F.binary_cross_entropy_with_logits(logits, y) - overlap
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
    total += loss.detach()
torch.optim.swa_utils.update_bn([torch.randn(6, 1, 6, 6) for _ in range(3)], model)
""",
}
_JAX = """\
import jax, jax.numpy as jnp, numpy as np
rng, key = np.random.default_rng(SEED), jax.random.key(SEED)
def weights_of(*shapes):
    return [jnp.asarray(rng.normal(size=shape) / 3, jnp.float32) for shape in shapes]
"""
_JAX_RECIPES = {
    "scanned-variational-autoencoder": """
def loss_of(weights, x, key):
    mean, spread = jnp.split(x @ weights[0], 2, 1)
    z = mean + jnp.exp(spread) * jax.random.normal(key, mean.shape)
    return jnp.mean((z @ weights[1] - x) ** 2) + jnp.mean(mean**2 + jnp.exp(2 * spread) - 2 * spread)
@jax.jit
def epoch(weights, batches, key):
    def step(weights, inputs):
        loss, slopes = jax.value_and_grad(loss_of)(weights, *inputs)
        return jax.tree.map(lambda weight, slope: weight - 0.01 * slope, weights, slopes), loss
    return jax.lax.scan(step, weights, (batches, jax.random.split(key, 3)))
weights, data = weights_of((6, 4), (2, 6)), rng.random((3, 8, 6), np.float32)
for number in range(4):
    key, used = jax.random.split(key)
    weights, losses = epoch(weights, data, used)
    print(float(jax.jit(loss_of)(weights, data[0], jax.random.key(7))))
""",
    "target-network": """
def loss_of(online, target, states, actions):
    wanted = 1 + 0.9 * jax.lax.stop_gradient(states[1:] @ target[0]).max(1)
    return jnp.mean((jnp.take_along_axis(states[:-1] @ online[0], actions[:, None], 1)[:, 0] - wanted) ** 2)
online = target = weights_of((4, 3))
slope_of = jax.jit(jax.grad(loss_of))
for step in range(6):
    slopes = slope_of(online, target, rng.random((9, 4), np.float32), rng.integers(3, size=8))
    online = [online[0] - 0.1 * slopes[0]]
    target = [0.99 * target[0] + 0.01 * online[0]]
""",
}
_KERAS = """\
import keras, numpy as np, tensorflow as tf
from keras import layers
keras.utils.set_random_seed(SEED)
"""
_KERAS_RECIPES = {
    "keras-gan": """
make = keras.Sequential([keras.Input((2,)), layers.Dense(4), layers.BatchNormalization()])
judge = keras.Sequential([keras.Input((4,)), layers.Dropout(0.2), layers.Dense(1)])
makers, judges = keras.optimizers.Adam(), keras.optimizers.Adam()
entropy = keras.losses.BinaryCrossentropy(from_logits=True)
@tf.function
def step(real):
    with tf.GradientTape() as making, tf.GradientTape() as judging:
        fake, true = judge(make(tf.random.normal([8, 2]), training=True), training=True), judge(real, training=True)
        maker_loss = entropy(tf.ones_like(fake), fake)
        judge_loss = entropy(tf.ones_like(true), true) + entropy(tf.zeros_like(fake), fake)
    makers.apply(making.gradient(maker_loss, make.trainable_weights), make.trainable_weights)
    judges.apply(judging.gradient(judge_loss, judge.trainable_weights), judge.trainable_weights)
for _ in range(5):
    step(np.random.rand(8, 4).astype("float32"))
print(make(tf.ones([2, 2]), training=False).shape)
""",
    "keras-frozen-base": """
base = keras.Sequential([keras.Input((4,)), layers.Dense(6), layers.BatchNormalization()])
base.trainable = False
model = keras.Sequential([keras.Input((4,)), base, layers.Dropout(0.2), layers.Dense(1)])
model.compile(keras.optimizers.SGD(0.01), "mse", run_eagerly=True)
x = np.random.rand(24, 4).astype("float32")
model.fit(x, x.sum(1), batch_size=8, epochs=2, validation_data=(x[:8], x[:8, 0]), verbose=0)
""",
}

PROGRAMS = [
    *(Program(name, "torch", _TORCH + text) for name, text in _TORCH_RECIPES.items()),
    *(Program(name, "jax", _JAX + text) for name, text in _JAX_RECIPES.items()),
    *(Program(name, "tensorflow", _KERAS + text) for name, text in _KERAS_RECIPES.items()),
]
