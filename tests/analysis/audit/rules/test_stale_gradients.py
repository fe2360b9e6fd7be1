from tests.analysis.audit.rules.look_alikes import cases, check


@cases(
    torch={
        "accumulation with momentum and a skipped step": """
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
            for index, (x, y) in enumerate(batches * 2):
                F.mse_loss(model(x), y).backward()
                if index % 2:
                    if index != 3:
                        optimizer.step()
                    for weight in model.parameters():
                        weight.grad = torch.zeros_like(weight)
        """,
        "closure": """
            model = network()
            optimizer = torch.optim.LBFGS(model.parameters(), max_iter=2)
            for x, y in batches[:3]:
                def closure():
                    optimizer.zero_grad()
                    loss = F.mse_loss(model(x), y)
                    loss.backward()
                    return loss
                optimizer.step(closure)
        """,
        "stray gradients of a GAN": """
            generator, critic = nn.Linear(2, 6), network()
            for_generator, for_critic = (torch.optim.SGD(net.parameters(), 0.1) for net in (generator, critic))
            for x, noise in batches[:4]:
                fake = generator(noise)
                for_critic.zero_grad()
                (-critic(x).mean()).backward()
                critic(fake.detach()).mean().backward()
                for_critic.step()
                for_generator.zero_grad()
                (-critic(fake).mean()).backward()
                for_generator.step()
        """,
        "both passes of a GAN before either update": """
            generator, critic = nn.Sequential(*(nn.Linear(2, 2) for _ in range(5)), nn.Linear(2, 6)), network()
            for_generator, for_critic = (torch.optim.SGD(net.parameters(), 0.1) for net in (generator, critic))
            for x, noise in batches[:4]:
                for_critic.zero_grad()
                (critic(generator(noise)) - critic(x)).mean().backward()
                for_generator.zero_grad()
                (-critic(generator(noise)).mean()).backward(inputs=list(generator.parameters()))
                for_critic.step()
                for_generator.step()
        """,
        "a backward pass for the input's gradient": """
            model = network()
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            for x, y in batches[:4]:
                F.mse_loss(model(x.requires_grad_()), y).backward()
                optimizer.zero_grad()
                F.mse_loss(model(x.detach() + 0.1 * x.grad.sign()), y).backward()
                optimizer.step()
        """,
    },
    jax={
        "momentum": """
            @jax.jit
            def step(params, velocity, x, y):
                gradients = jax.grad(lambda params: jnp.mean((predict(params, x) - y) ** 2))(params)
                velocity = jax.tree.map(lambda old, gradient: 0.9 * old + gradient, velocity, gradients)
                return descend(params, velocity), velocity
            velocity = jax.tree.map(jnp.zeros_like, params)
            for x, y in batches:
                params, velocity = step(params, velocity, x, y)
        """,
    },
    tensorflow={
        "the optimizer's own accumulation": """
            model = network()
            model.compile(keras.optimizers.SGD(momentum=0.9, gradient_accumulation_steps=2), "mse")
            for x, y in batches * 2:
                model.train_on_batch(x, y)
        """,
    },
)
def test_gradients_that_are_each_used_once_are_no_finding(program):
    check(program)
