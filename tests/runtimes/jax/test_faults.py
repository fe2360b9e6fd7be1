"""Each program's faulty line ends in `# origin`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from tests.runtimes.jax.support import first_origin, runs_of, source_line
from tests.support import Collector
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.jax.adapter import create_decorator
from tfdbg_cli.runtimes.jax.graph import interpreter
from tfdbg_cli.trace.control import Level

X = np.array([2.0, -1.0, 0.5], np.float32)
FAULTY, HEALTHY = [], []


def faulty(op, phase="forward", iteration=()):
    return lambda program: FAULTY.append(pytest.param(program, op, phase, iteration, id=program.__name__))


def compress(x):
    root = jnp.sqrt(x)  # origin
    return jnp.where(x > 1, root, x).sum()


def length(x):
    squares = (x * x).sum()
    return jnp.sqrt(squares)  # origin


def attend(scores, mask):
    masked = jnp.where(mask, scores, -jnp.inf)
    return jax.nn.softmax(masked)  # origin


@faulty("sqrt")
def where_hides_a_nan_from_the_loss_but_not_its_gradient():
    jax.jit(jax.value_and_grad(compress))(X)


@faulty("sqrt")
def the_same_without_jit():
    jax.grad(compress)(jnp.asarray(X))


@faulty("sqrt")
def the_same_with_jit_inside_grad():
    jax.grad(jax.jit(compress))(X)


@faulty("sqrt")
def the_same_under_remat_and_vmap():
    jax.jit(jax.vmap(jax.grad(jax.checkpoint(compress))))(np.stack([X, X]))


@faulty("div", "backward")
def derivative_of_a_root_at_zero():
    jax.jit(jax.grad(length))(0 * X)


@faulty("div", "backward")
def derivative_of_a_root_at_zero_without_jit():
    jax.grad(length)(jnp.zeros(3))


@faulty("div", "backward")
def eager_backward_op_that_was_first_used_on_another_line():
    jax.grad(lambda x: lax.log(x).sum())(jnp.ones(5))
    jax.grad(lambda x: lax.log(x).sum())(jnp.zeros(5))  # origin


@faulty("div", "backward", (2,))
def derivative_inside_a_scan():
    jax.jit(jax.grad(lambda xs: lax.scan(lambda total, x: (total + length(x), None), 0.0, xs)[0]))(
        np.array([[1.0], [2.0], [0.0], [3.0]])
    )


@faulty("div", iteration=(2,))
def filter_underflows_in_a_scan():
    def advance(belief, reading):
        joint = jnp.exp(jnp.log(belief) + jnp.log(jnp.array([1.0, 0.0]))) * jnp.exp(-(reading**2))
        belief = joint / joint.sum()  # origin
        return belief, belief

    jax.jit(lambda readings: lax.scan(advance, jnp.ones(2), readings)[1])(np.array([0.0, 1.0, 40.0, 0.0]))


@faulty("log", iteration=(3,))
def while_loop_without_jit():
    def body(state):
        level, total = state
        return level - 1, total + jnp.log(level)  # origin

    lax.while_loop(lambda state: state[0] > -2, body, (2.5, 0.0))


@faulty("log", iteration=(2,))
def one_member_of_a_batched_while_loop():
    def body(state):
        level, total = state
        return level - 1, total + jnp.log(level)  # origin

    def countdown(start, end):
        return lax.while_loop(lambda state: state[0] > end, body, (start, 0.0))[1]

    jax.jit(jax.vmap(countdown))(np.array([0.5, 1.5]), np.array([0.0, -1.0]))


@faulty("acos")
def branch_of_a_cond():
    def angle(x):
        return jnp.arccos(x)  # origin

    jax.jit(lambda x: lax.cond(x.sum() > 0, angle, jnp.log, x))(X)


@faulty("div", "backward")
def custom_vjp_rule():
    @jax.custom_vjp
    def magnitude(x):
        return jnp.abs(x)

    def backward(x, cotangent):
        return (cotangent * x / jnp.abs(x),)

    magnitude.defvjp(lambda x: (jnp.abs(x), x), backward)
    jax.jit(jax.grad(lambda x: magnitude(x).sum()))(0 * X)  # origin


@faulty("sub")
def softmax_of_a_fully_masked_row():
    jax.jit(attend)(np.ones((2, 2), np.float32), np.array([[True, False], [False, False]]))


@faulty("sub")
def softmax_of_a_fully_masked_row_eagerly():
    float(attend(jnp.ones((2, 2)), jnp.array([[True, False], [False, False]])).sum())


@faulty("dot_general")
def float16_product_overflows():
    def project(x):
        product = x @ x.T  # origin
        return product - product.mean()

    jax.jit(project)(np.full((2, 4), 200, np.float16))


@faulty("gather")
def index_out_of_bounds_fills_with_nan():
    def look_up(table, ids):
        return jnp.take(table, ids).sum()  # origin

    jax.jit(look_up)(X, np.array([0, 7]))


@faulty("log")
def eager_op_feeds_a_jitted_call():
    features = jnp.log(jnp.asarray(X))  # origin
    jax.jit(lambda x: (2 * x).sum())(features + 1)


@faulty("log")
def eager_op_is_captured_by_a_jitted_call():
    table = jnp.log(jnp.asarray(X))  # origin
    jax.jit(lambda x: (table * x).sum())(X)


@faulty("log")
def eager_result_is_only_tested():
    features = jnp.log(jnp.asarray(X))  # origin
    bool(jnp.isfinite(features * 2).all())


@faulty("div", "optimizer")
def update_of_donated_weights():
    def step(weights, x):
        gradient = jax.grad(lambda w: (w * x).sum())(weights)
        return weights - gradient / jnp.abs(gradient)  # origin

    weights = jnp.ones(3)
    jax.jit(step, donate_argnums=0)(weights, np.array([1.0, 0.0, 2.0], np.float32))
    assert weights.is_deleted()


@faulty("log", iteration=(1,))
def random_keys_as_loop_state():
    def draw(key, low):
        key, used = jax.random.split(key)
        return key, (used, jnp.log(jax.random.uniform(used) + low))  # origin

    jax.jit(lambda key: lax.scan(draw, key, np.array([1.0, -2.0])))(jax.random.key(0))


@HEALTHY.append
def masks_in_eager_and_jitted_code():
    mask = jnp.tril(jnp.ones((3, 3), bool))
    float(attend(jnp.ones((3, 3)), mask).sum())
    jax.jit(attend)(jnp.ones((3, 3)), mask)
    jax.grad(lambda scores: attend(scores, mask)[1, 0])(jnp.ones((3, 3)))


@HEALTHY.append
def mask_returned_by_one_call_and_used_by_the_next():
    bias = jax.jit(lambda keep: jnp.log(keep.astype(float)))(np.array([True, False]))
    jax.jit(jax.nn.softmax)(bias)
    str(jnp.log(jnp.tril(jnp.ones((2, 2)))))


@HEALTHY.append
def nan_that_where_discards():
    jax.jit(compress)(X)
    float(compress(jnp.asarray(X)))


@HEALTHY.append
def library_functions_with_infinities_inside():
    x = jnp.asarray(X)
    float(jax.nn.logsumexp(x, where=x > 0) + jax.random.truncated_normal(jax.random.key(0), -1, 1) + jnp.nanmax(x))
    jax.jit(jax.grad(lambda x: lax.cond(x[0] > 0, lambda: jnp.sin(x).sum(), lambda: jnp.exp(x).sum())))(x)


@HEALTHY.append
def error_that_the_program_catches():
    with pytest.raises(TypeError):
        jax.jit(lambda x: x @ x[:2])(X)


@pytest.mark.parametrize("level", [Level.CHECK, Level.VALUES])
@pytest.mark.parametrize(("program", "op", "phase", "iteration"), FAULTY)
def test_origin(program, op, phase, iteration, level):
    runs = runs_of(program, level)
    origin = first_origin(runs)
    assert [text for run in runs for text in (*run.notices, run.disagreement) if text] == []
    execution = origin.execution
    assert (execution.node.op, execution.node.phase, execution.iteration) == (op, phase, iteration)
    assert source_line(origin).endswith("# origin\n")


@pytest.mark.parametrize("program", HEALTHY)
def test_no_false_alarm(program):
    runs = runs_of(program)
    assert [text for run in runs for text in run.notices] == []
    assert not any(find_fault(run).is_fault for run in runs)


def test_bad_feed_is_named_with_its_first_reader():
    batch = {"x": jnp.asarray(np.array([1, np.nan], np.float32))}
    origin = first_origin(runs_of(lambda: jax.jit(lambda batch: jnp.tanh(batch["x"]))(batch)))
    assert (origin.tensor.name, origin.index, origin.execution.node.op) == ("batch/x", (1,), "tanh")


def test_later_call_is_traced_to_the_call_that_made_its_feed():
    def program():
        state = jax.jit(lambda x: jnp.log(x))(X)
        for _ in range(8):
            state = double(state)

    double = jax.jit(lambda x: 2 * x)
    origin = first_origin(runs_of(program)[-1:])
    assert (origin.execution.node.op, origin.execution.run_number) == ("log", 1)


def test_strict_finds_a_nan_that_no_result_holds():
    assert first_origin(runs_of(lambda: jax.jit(compress)(X), strict=True)).execution.node.op == "sqrt"


def test_long_loop_is_opened_only_where_it_goes_wrong(monkeypatch):
    monkeypatch.setattr(interpreter, "MOST_EXECUTIONS", 50)
    (run,) = runs_of(lambda: jax.jit(lambda: lax.fori_loop(0, 200, lambda i, x: x + jnp.sqrt(150.0 - i), 0.0))())
    origin = first_origin([run])
    assert (origin.execution.node.op, origin.execution.iteration) == ("sqrt", (151,))
    assert len(run.executions) < 300 and "one node" in run.notices[0]


def mismatched(x):
    return jnp.tanh(x) @ jnp.ones(2)  # origin


def misfolded(x):
    return x.reshape(2, 2)  # origin


@pytest.mark.parametrize(
    ("function", "op"),
    [
        (jax.jit(mismatched), "dot_general"),
        (mismatched, "dot_general"),
        (jax.grad(mismatched), "dot_general"),
        (jax.jit(misfolded), "reshape"),
        (misfolded, "reshape"),
    ],
)
def test_uncaught_shape_error_is_blamed_on_its_op(function, op):
    collector = Collector()
    with pytest.raises(TypeError), create_decorator(None).install(Attachment(collector)):
        function(jnp.asarray(X))
    origin = first_origin(collector.runs)
    assert origin.execution.node.op == op and source_line(origin).endswith("# origin\n")


def test_programs_own_exception_is_no_ops_fault():
    def refuse(x):
        raise ValueError("no")

    collector = Collector()
    with pytest.raises(ValueError, match="no"), create_decorator(None).install(Attachment(collector)):
        jax.jit(refuse)(X)
    assert first_origin(collector.runs) is None
