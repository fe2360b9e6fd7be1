"""Faults from the field in TensorFlow, both in a tf.function and op by op."""

import numpy as np
import pytest

from tests.analysis.origin.support import checked

tf = pytest.importorskip("tensorflow")


@pytest.fixture(params=["function", "eager"])
def printed(request):
    def run(function, operand, **options):
        x = tf.constant(operand)
        compiled = tf.function(function, autograph=False) if request.param == "function" else function
        return checked(lambda: compiled(x).numpy(), **options)

    return run


def ctc(x):
    labels = tf.sparse.from_dense([[1, 1]])
    return tf.nn.ctc_loss(labels, x[:, None], None, tf.constant([2]), blank_index=0)


ONES, EYE = [[1.0, 1], [1, 1]], [[1.0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("function", "operand", "code", "words"),
    [
        (tf.linalg.cholesky, [[1.0, 2], [2, 1]], "not_positive_definite", "from -1 to 3"),
        (lambda x: tf.linalg.triangular_solve(x - 1, x), EYE, "singular_matrix", "diagonal is 0"),
        (lambda x: tf.linalg.slogdet(x)[1], ONES, "singular_matrix", "its rank is 1, not 2"),
        (tf.linalg.inv, ONES, "exception", "its rank is 1, not 2"),
        (ctc, EYE, "no_alignment", "it needs 3 frames, and has 2"),
        (lambda x: tf.gather(x, tf.cast(tf.math.log1p(-9 * x[0]), tf.int32)), EYE, "out_of_domain", "casts the NaN"),
        (lambda x: tf.sqrt(tf.cast(tf.square(x), tf.float32)), [3, 50_000], "integer_wrap", "does not fit int32"),
        (lambda x: tf.math.log(tf.cast(x + 1, tf.float32)), np.uint8([3, 255]), "integer_wrap", "wraps round to 0"),
    ],
)
def test_the_op_that_the_user_wrote_is_explained(printed, function, operand, code, words):
    found = printed(function, operand)
    assert found["code"] == code and words in found["cause"]


def test_a_swallowed_overflow_is_a_fault_under_strict(printed):
    assert (
        printed(lambda x: tf.math.l2_normalize(x, -1), [[1, 2], [1e20, 1]], strict=True)["code"] == "swallowed_overflow"
    )
    assert printed(lambda x: 1 / (1 + tf.exp(x)), [100.0, 1], strict=True)["verdict"] == "healthy"


def test_the_op_at_which_the_replay_raises_is_blamed_for_the_nan_of_compiled_code():
    @tf.function(jit_compile=True)
    def loss(scores, labels):
        return tf.reduce_mean(tf.nn.sparse_softmax_cross_entropy_with_logits(labels, scores))

    found = checked(lambda: loss(tf.ones((2, 3)), tf.constant([1, 7])).numpy())
    assert (found["verdict"], found["code"]) == ("nonfinite", "label_out_of_range")
    assert "the label 7 is out of range" in found["text"] and "sparse_softmax" in found["source"]


def test_a_learning_rate_that_is_nan_is_named():
    keras = pytest.importorskip("keras")

    def train():
        model = keras.Sequential([keras.Input((2,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse", jit_compile=False)
        rates = keras.callbacks.LearningRateScheduler(lambda epoch: [0.1, float("nan")][epoch])
        model.fit(np.ones((2, 2)), np.ones((2, 1)), epochs=2, verbose=0, callbacks=[rates])

    assert checked(train)["code"] == "nonfinite_learning_rate"
