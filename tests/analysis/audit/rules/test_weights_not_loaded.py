from tests.analysis.audit.rules.look_alikes import cases, check


@cases(
    torch={
        "new head that is evaluated and then trained": """
            model = network()
            model.load_state_dict(network()[:1].state_dict(), strict=False)
            with torch.no_grad():
                model(held_out)
            train(model, torch.optim.Adam(model.parameters()))
            with torch.no_grad():
                model(held_out)
        """,
        "new adapter": """
            model = nn.ModuleDict({"base": network(), "down": nn.Linear(6, 1), "up": nn.Linear(1, 2, bias=False)})
            nn.init.zeros_(model["up"].weight)
            model.load_state_dict(network().state_dict(prefix="base."), strict=False)
            print(model["base"](held_out) + model["up"](model["down"](held_out)))
        """,
        "tied weights": """
            model = nn.Sequential(nn.Linear(6, 6, bias=False), nn.Linear(6, 6, bias=False))
            model[1].weight = model[0].weight
            model.load_state_dict({"0.weight": torch.eye(6)}, strict=False)
            print(model(held_out))
        """,
    },
    jax={
        "random baseline beside the loaded model": """
            import pickle
            saved = pickle.loads(pickle.dumps(jax.device_get(params)))
            keys = jax.random.split(jax.random.key(0))
            baseline = {name: jax.random.normal(key, saved[name].shape) for name, key in zip(saved, keys)}
            print(jax.jit(predict)(saved, batches[0][0]), jax.jit(predict)(baseline, batches[0][0]))
        """,
    },
    tensorflow={
        "checkpoint that matches": """
            import tempfile
            with tempfile.TemporaryDirectory() as folder:
                path = tf.train.Checkpoint(model=network()).save(f"{folder}/saved")
                model = network()
                tf.train.Checkpoint(model=model).restore(path)
            print(model(batches[0][0]))
        """,
    },
)
def test_a_load_that_leaves_nothing_out_by_mistake_is_no_finding(program):
    check(program)


@cases(
    tensorflow={
        "other key": """
            import tempfile
            with tempfile.TemporaryDirectory() as folder:
                path = tf.train.Checkpoint(net=network()).save(f"{folder}/saved")
                model = network()
                tf.train.Checkpoint(model=model).restore(path).expect_partial()  # origin
            print(model(batches[0][0]))
        """
    }
)
def test_a_checkpoint_that_does_not_match_is_found(program):
    check(program, "weights-not-loaded")
