"""Faults from the field in JAX, both under jit and op by op."""

import pytest

from tests.analysis.origin.support import checked

jax = pytest.importorskip("jax")
optax = pytest.importorskip("optax")
jnp = jax.numpy


@pytest.fixture(params=["jit", "eager"])
def printed(request):
    def run(function, *operands, **options):
        arrays = [jnp.asarray(operand) for operand in operands]
        compiled = jax.jit(function) if request.param == "jit" else function
        return checked(lambda: compiled(*arrays).tolist(), **options)

    run.is_eager = request.param == "eager"
    return run


def gradient_of(function):
    return jax.grad(lambda x: (function(x) * jnp.arange(4.0).reshape(2, 2)).sum())


ONES, EYE = [[1.0, 1], [1, 1]], [[1.0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("function", "operand", "code", "words"),
    [
        (jnp.linalg.cholesky, [[1.0, 2], [2, 1]], "not_positive_definite", "from -1 to 3"),
        (lambda x: jnp.linalg.solve(x, jnp.arange(2.0)), ONES, "singular_matrix", "its rank is 1, not 2"),
        (lambda x: jnp.linalg.slogdet(x)[1], [[1.0] * 4] * 4, "singular_matrix", "its rank is 1, not 4"),
        (lambda x: jax.scipy.linalg.solve_triangular(x - 1, x), EYE, "singular_matrix", "diagonal is 0"),
        (gradient_of(lambda x: jnp.linalg.eigh(x)[1]), EYE, "repeated_eigenvalues", "repeated eigenvalue"),
        (gradient_of(lambda x: jnp.linalg.svd(x)[0]), EYE, "repeated_eigenvalues", "repeated singular value"),
        (
            lambda x: optax.softmax_cross_entropy_with_integer_labels(x, jnp.array([1, 7])),
            EYE,
            "index_out_of_range",
            "label is out of range",
        ),
        (lambda x: (x * (x > 5)).sum() / (x > 5).sum(), EYE, "zero_over_zero", "not masked or ignored"),
        (lambda x: jnp.take(x, jnp.exp(100 * x[0]).astype(int), axis=0), EYE, "overflow", "casts the Inf to int32"),
    ],
)
def test_the_op_that_the_user_wrote_is_explained(printed, function, operand, code, words):
    found = printed(function, operand)
    assert found["code"] == code and words in found["cause"]


@pytest.mark.parametrize("square", [lambda x: x * x, lambda x: x**2, jnp.square])
def test_a_nan_is_followed_back_to_an_integer_that_wrapped_round(printed, square):
    samples = jnp.array([[1, 2], [200, 210]], jnp.int16)
    found = printed(lambda x: jnp.sqrt(square(x).astype(float).mean(1)), samples)
    assert found["code"] == "integer_wrap" and "40000 does not fit int16" in found["cause"]


def test_a_swallowed_overflow_is_a_fault_where_every_op_is_seen(printed):
    def rms_norm(x):
        return x * jax.lax.rsqrt(jnp.mean(x**2, -1, keepdims=True) + 1e-6)

    x = [[1.0, 2], [1e20, 1]]
    assert printed(rms_norm, x, strict=True)["code"] == "swallowed_overflow"
    assert printed(rms_norm, x)["verdict"] == ("nonfinite" if printed.is_eager else "healthy")
    assert printed(lambda x: x / (1 + jnp.exp(x)), [100.0, 1], strict=True)["verdict"] == "healthy"


def test_a_learning_rate_that_is_nan_is_named():
    def update(weights, rate):
        optimizer = optax.sgd(rate)
        gradient = jax.grad(lambda weights: (weights**2).sum())(weights)
        return optax.apply_updates(weights, optimizer.update(gradient, optimizer.init(weights))[0])

    given = checked(lambda: jax.jit(lambda weights, lr: update(weights, lr))(jnp.ones(2), float("nan")))
    assert given["code"] == "nonfinite_learning_rate"
    scheduled = checked(lambda: jax.jit(lambda weights, step: update(weights, (1 - step / 5) ** 0.9))(jnp.ones(2), 6))
    assert scheduled["code"] == "out_of_domain" and "learning rate" in scheduled["cause"]
