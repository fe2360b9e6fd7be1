"""`jax.jit` against the same ops run one by one."""

import inspect
import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from tfdbg_cli import diff
from tfdbg_cli.app.cli.entry import main
from tfdbg_cli.testing import assert_healthy


def simplified(x):
    """XLA turns log(exp(x)) into x, so only the compiled code sees a number beyond the clipped Inf."""
    grown = jnp.log(jnp.exp(x * 2))
    kept = jnp.where(jnp.isinf(grown), 0.0, grown)
    return jnp.sqrt(100 - kept) + 1


def line_of(text):
    lines, first = inspect.getsourcelines(simplified)
    return first + next(count for count, line in enumerate(lines) if text in line)


LARGE = np.array([1, 80], np.float32)


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_a_training_step_with_dropout_and_a_loop_is_the_same(dtype):
    def loss(weight, x):
        x = jax.lax.scan(lambda state, _: (jnp.tanh(state @ weight), None), x, length=2)[0]
        return jax.nn.logsumexp(x * jax.random.bernoulli(jax.random.key(0), 0.5, x.shape))

    step, numbers = jax.value_and_grad(loss), np.random.default_rng(0).normal(size=(2, 8, 8))
    found = diff(step, jax.jit(step), tuple(jnp.asarray(numbers, dtype)))
    print(found)
    assert found.verdict == "same"


def test_a_rewrite_that_is_closer_to_float64_is_the_same():
    def there_and_back(x):
        return jnp.log(jnp.exp(x))

    found = diff(there_and_back, jax.jit(there_and_back), np.linspace(1e-6, 1e-5, 64, dtype=np.float32))
    assert (found.verdict, found.json["error"] > 1e-3) == ("same", True)


def test_diff_names_the_op_that_xla_rewrote():
    found = diff(simplified, jax.jit(simplified), LARGE)
    print(found)
    assert (found.verdict, found.origin["op"], found.origin["line"]) == ("diverge", "log", line_of("jnp.log"))


@pytest.mark.parametrize("inside", [False, True])
def test_a_nan_that_only_the_compiled_code_has_is_placed(inside):
    jitted = jax.jit(simplified)
    with pytest.raises(AssertionError, match="only the compiled code has this NaN") as raised:
        assert_healthy((lambda x: jitted(x) * 2) if inside else jitted, jnp.asarray(LARGE))
    assert f"test_compiled.py:{line_of('jnp.sqrt')}" in str(raised.value)


@pytest.mark.parametrize(
    ("call", "status"),
    [("jax.jit(f)(x / 80)", 0), ("jax.jit(f)(x)", 1), ("jax.vmap(jax.jit(f))(x)", 1), ("f(x)", 2)],
)
def test_a_script(call, status, tmp_path, capfd):
    source = f"import jax, jax.numpy as jnp\n{inspect.getsource(simplified)}\nf, x = simplified, jnp.array([1.0, 80])\n"
    (tmp_path / "job.py").write_text(source + call)
    assert main(["diff", "--compiled", "--json", str(tmp_path / "job.py")]) == status
    assert json.loads(capfd.readouterr().out)["verdict"] == ["same", "diverge", "unchecked"][status]
