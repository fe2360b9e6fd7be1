import pytest

from tests.analysis.audit.auditing import assert_finds
from tests.analysis.audit.rules.look_alikes import cases, check


@cases(
    torch={
        "Monte Carlo dropout": """
            model = network(nn.Dropout())
            train(model, torch.optim.Adam(model.parameters()))
            with torch.no_grad():
                mean = torch.stack([model(held_out) for _ in range(3)]).mean(0)
                print(F.mse_loss(mean, held_out_targets).item())
                print(model(held_out.repeat(3, 1)).std().item())
        """,
        "norm that is frozen after an evaluation": """
            model = network(nn.BatchNorm1d(12))
            optimizer = torch.optim.Adam(model.parameters())
            train(model, optimizer)
            with torch.no_grad():
                print(F.mse_loss(model.eval()(held_out), held_out_targets).item())
            model.train()
            model[1].eval()
            train(model, optimizer)
        """,
        "rollouts": """
            model = network(nn.Dropout())
            optimizer = torch.optim.Adam(model.parameters())
            for x, y in batches:
                with torch.no_grad():
                    actions = torch.cat([torch.multinomial(model(state[None]).softmax(1), 1) for state in x[:3]])
                optimizer.zero_grad()
                (-model(x[:3]).log_softmax(1).gather(1, actions) * y[:3, :1]).mean().backward()
                optimizer.step()
        """,
        "recomputation": """
            from torch.utils.checkpoint import checkpoint
            model = network(nn.Dropout())
            optimizer = torch.optim.Adam(model.parameters())
            train(lambda x: checkpoint(model, x.requires_grad_(), use_reentrant=True), optimizer)
            train(lambda x: checkpoint(model, x, use_reentrant=False), optimizer)
        """,
        "statistics that are measured again": """
            model = network(nn.BatchNorm1d(12), nn.Dropout())
            train(model, torch.optim.Adam(model.parameters()))
            torch.optim.swa_utils.update_bn(batches, model)
        """,
    },
    jax={
        "Monte Carlo dropout": """
            def noisy(params, x, key):
                hidden = x @ params["w1"]
                return hidden * jax.random.bernoulli(key, 0.5, hidden.shape) / 0.5 @ params["w2"]
            loss = lambda params, x, y, key: jnp.mean((noisy(params, x, key) - y) ** 2)
            step = jax.jit(lambda params, *batch: descend(params, jax.grad(loss)(params, *batch)))
            keys = jax.random.split(jax.random.key(0), 9)
            for (x, y), key in zip(batches[:3], keys):
                params = step(params, x, y, key)
            print([jax.jit(loss)(params, *batches[3], key) for key in keys[3:6]])
            print(jax.jit(jax.vmap(loss, (None, None, None, 0)))(params, *batches[4], keys[6:]).mean())
        """,
    },
    tensorflow={
        "Monte Carlo dropout": """
            model = network(layers.Dropout(0.5))
            model.compile("sgd", "mse")
            model.train_on_batch(*batches[0])
            x, y = batches[1]
            print(float(tf.reduce_mean((tf.add_n([model(x, training=True) for _ in range(3)]) / 3 - y) ** 2)))
        """,
    },
)
def test_a_mode_that_is_meant_is_no_finding(program):
    check(program)


def test_dropout_that_ignores_eval_mode_is_a_fault_even_on_the_training_input():
    pytest.importorskip("torch")
    program = """
        import torch, torch.nn.functional as F

        class Model(torch.nn.Sequential):
            def forward(self, x):
                return self[1](F.dropout(self[0](x)))  # origin

        model, x, y = Model(torch.nn.Linear(6, 16), torch.nn.Linear(16, 3)), torch.randn(30, 6), torch.randint(3, (30,))
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(4):
            optimizer.zero_grad()
            F.cross_entropy(model.train()(x)[:20], y[:20]).backward()
            optimizer.step()
            with torch.no_grad():
                print((model.eval()(x).argmax(1) == y)[20:].float().mean().item())
    """
    assert_finds(program, "wrong-mode")


_SCORED = {
    "flattened tokens": """
        import torch, torch.nn.functional as F
        from torch import nn

        model = nn.Sequential(nn.Embedding(30, 8), nn.Linear(8, 8), nn.Dropout(), nn.Linear(8, 30))
        optimizer, corpus = torch.optim.Adam(model.parameters()), torch.randint(30, (3, 2, 4, 9))
        for tokens, held_out in corpus:
            with torch.no_grad():
                scores = model(held_out[:, :-1])  # origin
                print(F.cross_entropy(scores.view(-1, 30), held_out[:, 1:].contiguous().view(-1)).item())
            optimizer.zero_grad()
            F.cross_entropy(model(tokens[:, :-1]).transpose(1, 2), tokens[:, 1:]).backward()
            optimizer.step()
    """,
    "noise as the target": """
        import torch
        from torch import nn

        model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 6))
        optimizer = torch.optim.Adam(model.parameters())
        for clean, held_out in torch.randn(3, 2, 16, 6):
            with torch.no_grad():
                noise = torch.randn(16, 6)
                print((model(held_out + noise) - noise).square().mean().item())  # origin
            noise = torch.randn(16, 6)
            optimizer.zero_grad()
            (model(clean + noise) - noise).square().mean().backward()
            optimizer.step()
    """,
    "optax": """
        import jax, numpy as np, optax

        random, keys = np.random.default_rng(0), iter(jax.random.split(jax.random.key(0), 6))
        params = [random.normal(size=shape).astype("float32") for shape in [(6, 8), (8, 3)]]

        def loss(params, x, y, key):
            hidden = x @ params[0] * jax.random.bernoulli(key, 0.5, (len(x), 8)) / 0.5
            return optax.softmax_cross_entropy_with_integer_labels(hidden @ params[1], y).mean()

        def batch():
            return random.normal(size=(4, 6)).astype("float32"), random.integers(3, size=4), next(keys)

        step = jax.jit(lambda params, *data: [w - 0.1 * g for w, g in zip(params, jax.grad(loss)(params, *data))])
        evaluate = jax.jit(lambda *arguments: loss(*arguments))  # origin
        for _ in range(3):
            print(evaluate(params, *batch()))
            params = step(params, *batch())
    """,
}


@pytest.mark.parametrize("loss", _SCORED)
def test_each_form_of_loss_counts_as_a_score(loss):
    pytest.importorskip("optax" if loss == "optax" else "torch")
    assert_finds(_SCORED[loss], "wrong-mode")
