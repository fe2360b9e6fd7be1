import pytest

from tests.analysis.audit.auditing import assert_finds
from tests.analysis.audit.rules.look_alikes import cases, check


@cases(
    torch={
        "frozen layer": """
            model = network()
            model[0].requires_grad_(False)
            train(model, torch.optim.Adam(model.parameters()))
        """,
        "loaded body that no optimizer holds": """
            model = network()
            model.load_state_dict(network().state_dict())
            train(model, torch.optim.Adam(model[2].parameters()))
        """,
        "teacher and target network": """
            model, teacher = network(), network().eval()
            target = copy.deepcopy(model)
            train(lambda x: model(x) - teacher(x) - target(x).detach(), torch.optim.Adam(model.parameters()))
        """,
        "unused head and idle expert": """
            model, head, experts = network(), nn.Linear(2, 2), nn.ModuleList([nn.Linear(2, 2), nn.Linear(2, 2)])
            def forward(x):
                hidden = model(x)
                print(head(hidden).sum().item())
                return experts[0](hidden) + 0 * experts[1](hidden)
            train(forward, torch.optim.SGD(nn.ModuleList([model, head, experts]).parameters(), 0.1))
        """,
        "two optimizers, one with a rate of 0": """
            model = network()
            train(model, torch.optim.SGD(model[0].parameters(), 0.0), torch.optim.SGD(model[2].parameters(), 0.1))
        """,
        "adapter that starts at zero": """
            model, down, up = network().requires_grad_(False), nn.Linear(6, 1), nn.Linear(1, 2, bias=False)
            nn.init.zeros_(up.weight)
            train(lambda x: model(x) + up(down(x)), torch.optim.SGD([*down.parameters(), up.weight], 0.1))
        """,
        "gradients of the input alone": """
            model, image = network(), torch.randn(8, 6, requires_grad=True)
            train(lambda x: model(image), torch.optim.Adam([image]))
        """,
    },
    jax={
        "frozen layer and teacher": """
            @jax.jit
            def step(params, teacher, x):
                def loss(params):
                    frozen = {**params, "w1": jax.lax.stop_gradient(params["w1"])}
                    return jnp.mean((predict(frozen, x) - jax.lax.stop_gradient(predict(teacher, x))) ** 2)
                return descend(params, jax.grad(loss)(params))
            teacher = jax.tree.map(lambda weight: weight / 2, params)
            for x, y in batches:
                params = step(params, teacher, x)
        """,
    },
    tensorflow={
        "frozen layer and teacher": """
            model, teacher, optimizer = network(), network(), keras.optimizers.SGD()
            model.layers[0].trainable = False
            for x, y in batches:
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(x) - teacher(x)) ** 2)
                optimizer.apply(tape.gradient(loss, model.trainable_variables), model.trainable_variables)
        """,
    },
)
def test_a_weight_that_is_meant_to_stay_is_no_finding(program):
    check(program)


@cases(
    torch={
        "optimizer of another model": """
            model = network()
            optimizer = torch.optim.Adam(model.parameters())  # origin
            model = copy.deepcopy(model)
            train(model, optimizer)
        """,
        "layer under no_grad": """
            model = network()
            def forward(x):
                with torch.no_grad():
                    hidden = model[0](x)  # origin
                return model[2](hidden)
            train(forward, torch.optim.Adam(model.parameters()))
        """,
    },
)
def test_the_reason_why_a_weight_stays_is_found(program):
    assert "never changed" in check(program, "never-learns").evidence


@pytest.mark.parametrize(
    "loss",
    [
        "F.mse_loss(model(x).argmax(1).float(), y.float()).requires_grad_()",
        "torch.tensor(F.cross_entropy(model(x), y).item(), requires_grad=True)",
    ],
)
def test_a_loss_that_is_made_to_require_a_gradient_trains_nothing(loss):
    pytest.importorskip("torch")
    program = f"""
        import torch, torch.nn.functional as F
        from torch import nn

        model = nn.Sequential(nn.Linear(6, 8), nn.Dropout(), nn.Linear(8, 3))
        optimizer = torch.optim.Adam(model.parameters())
        for x, y in zip(torch.randn(4, 8, 6), torch.randint(3, (4, 8))):
            optimizer.zero_grad()
            {loss}.backward()  # origin
            optimizer.step()
    """
    assert_finds(program, "never-learns")
