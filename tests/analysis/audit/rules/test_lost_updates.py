from tests.analysis.audit.rules.look_alikes import cases, check

BY_HAND = """
model = network().bfloat16()
kept = [weight.detach().float() * {start} for weight in model.parameters()]
for x, y in batches[:4]:
    model.zero_grad()
    F.mse_loss(model(x.bfloat16()).float(), y).backward()
    with torch.no_grad():
        for weight, own in zip(model.parameters(), kept):
            {update}
"""


@cases(
    torch={
        "master weights": BY_HAND.format(start=1, update="weight.copy_(own.sub_(1e-4 * weight.grad))"),
        "stochastic rounding": BY_HAND.format(
            start=0,
            update="bits = (weight.float() - 1e-4 * weight.grad).view(torch.int32); "
            "weight.copy_(((bits + torch.randint_like(bits, 65536)) & -65536).view(torch.float32))",
        ),
        "compensated sum": BY_HAND.format(
            start=0,
            update="own.sub_(1e-4 * weight.grad); old = weight.clone(); weight.add_(own); own.add_(old - weight)",
        ),
        "the end of a schedule": """
            model = network().bfloat16()
            optimizer = torch.optim.Adam(model.parameters())
            for rate in (1e-2, 1e-6):
                optimizer.param_groups[0]["lr"] = rate
                train(lambda x: model(x.bfloat16()), optimizer)
        """,
    },
    jax={
        "master weights": """
            @jax.jit
            def step(params, x, y):
                narrow = jax.tree.map(jnp.bfloat16, params)
                return descend(params, jax.grad(lambda one: jnp.mean((predict(one, x) - y) ** 2))(narrow), 1e-4)
            for x, y in batches:
                params = step(params, x, y)
        """,
    },
)
def test_small_updates_that_are_kept_are_no_finding(program):
    check(program)


@cases(
    torch={
        "norm": """
            model = network(nn.LayerNorm(12)).to(torch.bfloat16)  # origin
            train(lambda x: model(x.bfloat16()), torch.optim.Adam(model.parameters(), 1e-3))
        """
    }
)
def test_one_weight_that_cannot_move_is_found_among_those_that_do(program):
    assert check(program, "lost-updates").subjects == ("1.weight",)
