import numpy as np
import pytest
import tensorflow as tf
from numpy.testing import assert_allclose, assert_array_equal

from tests.runtimes.tensorflow.programs import assert_faithful, check, marked_line, succeeded, watched
from tests.support import debug
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Phase


def trainer(**options):
    w = tf.Variable([1.0, 2.0], name="w")

    @tf.function(**options)
    def step(x):
        with tf.GradientTape() as tape:
            scaled = tf.multiply(w, x, name="scaled")
            waved = tf.sin(scaled)  # sine
            loss = tf.reduce_sum(tf.sin(waved) + scaled**2)
        w.assign_sub(0.1 * tape.gradient(loss, w))
        return {"loss": loss}

    return w, step


X = np.array([0.5, 1.0], np.float32)


@pytest.mark.parametrize("level", [Level.UNWATCHED, Level.CHECK, Level.VALUES])
def test_training_gives_the_unwrapped_results(level):
    (w, step), (plain_w, plain_step) = trainer(), trainer()
    wrapped, runs = watched(step, Plan(level))
    for _ in range(3):
        assert wrapped(tf.constant(X))["loss"] == plain_step(tf.constant(X))["loss"]
    assert_array_equal(w, plain_w)
    assert [run.label for run in runs] == ["step"] * 3
    if level is Level.VALUES:
        assert_faithful(runs[2])
        assert_allclose(runs[2].named("scaled:0")[0].value(), runs[1].named("w:0")[-1].value() * X)


@pytest.mark.parametrize("traced_before", [False, True])
def test_gradient_ops_point_at_their_forward_line(traced_before):
    _, step = trainer()
    if traced_before:
        step(X)
    wrapped, runs = watched(step)
    wrapped(X)
    cosines = [node for node in runs[0].nodes() if node.op == "Cos"]
    assert [(node.phase, node.forward.name) for node in cosines] == [(Phase.BACKWARD, "Sin_1"), (Phase.BACKWARD, "Sin")]
    assert cosines[1].location().line == marked_line(trainer, "# sine")
    assert next(node for node in runs[0].nodes() if node.op == "AssignSubVariableOp").phase is Phase.OPTIMIZER


def test_a_compiled_function_keeps_its_own_result_and_says_so():
    (w, step), (plain_w, plain_step) = trainer(jit_compile=True), trainer(jit_compile=True)
    wrapped, runs = watched(step)
    for _ in range(2):
        assert wrapped(X)["loss"] == plain_step(X)["loss"]
    assert_array_equal(w, plain_w)
    assert "XLA" in runs[1].notices[0]
    assert runs[1].named("scaled:0") and not runs[1].disagreement


def test_stepping_back_over_an_update_makes_it_once():
    count = tf.Variable(0, name="count")
    bump = tf.function(lambda: count.assign_add(1) * 10)
    commands = ["break AssignAddVariableOp", "continue", "step", "reverse_step", "reverse_step", "delete 1", "continue"]
    result, records = debug(bump, commands, lambda wrapped: wrapped())
    succeeded(records)
    assert (int(result), int(count)) == (10, 1)


def test_an_edit_inside_a_loop_reaches_the_caller_and_the_variable():
    total = tf.Variable(0.0, name="total")

    @tf.function
    def doubling(x):
        for _ in tf.range(3):
            x = tf.multiply(x, 2.0, name="twice")
            total.assign_add(x)
        return x

    commands = [
        "break while/body/twice",
        "continue",
        "continue",
        "inject while/body/twice:0 10",
        "delete 1",
        "continue",
    ]
    result, records = debug(doubling, commands, lambda wrapped: wrapped(tf.constant(1.0)))
    succeeded(records)
    assert (float(result), float(total)) == (20, 2 + 10 + 20)


def test_a_weight_edited_at_the_start_stays_edited():
    w = tf.Variable(2.0, name="w")
    result, records = debug(tf.function(lambda x: w * x), ["inject w:0 5", "run"], lambda f: f(tf.constant(3.0)))
    succeeded(records)
    assert (float(result), float(w)) == (15, 5)


def test_iterators_and_seeded_draws_inside_loops_and_calls_run_once():
    def three_calls(wrap):
        tf.random.set_seed(1)
        noise = tf.function(lambda: tf.random.normal([]))

        @tf.function
        def add_up(batches):
            total = 0.0
            for n in tf.range(3):
                total += tf.switch_case(n, [lambda: next(batches), lambda: noise() + next(batches) + noise()])
            return total

        function, batches = wrap(add_up), iter(tf.data.Dataset.range(20, output_type=tf.float32))
        return [float(function(batches)) for _ in range(3)], float(next(batches))

    all_runs = []

    def wrap(function):
        wrapped, runs = watched(function)
        all_runs.append(runs)
        return wrapped

    try:
        assert three_calls(wrap) == three_calls(lambda function: function)
    finally:
        tf.random.set_seed(None)
    for run in all_runs[0]:
        assert_faithful(run)
    reads = [each for each in all_runs[0][1].executions if each.node.op == "IteratorGetNext"]
    assert [float(each.outputs[0].value()) for each in reads] == [3, 4, 5]


def test_python_called_from_a_graph_runs_once():
    calls = []

    def note(x):
        calls.append(float(x))
        return x + 1

    function = tf.function(lambda x: tf.py_function(note, [x], tf.float32) * 2)
    result, _ = debug(function, ["step -t 2", "reverse_step", "continue"], lambda wrapped: wrapped(tf.constant(1.0)))
    assert (float(result), calls) == (4, [1])


def test_embeddings_generators_and_tables_replay_faithfully():
    table = tf.lookup.StaticHashTable(tf.lookup.KeyValueTensorInitializer(["a", "b"], [0, 2]), 1)
    rows, generator = tf.Variable(np.eye(3, dtype="float32")), tf.random.Generator.from_seed(1)

    @tf.function
    def step(words):
        ids = table.lookup(words)
        rows.scatter_sub(tf.IndexedSlices(generator.normal([2, 3]), ids))
        return tf.gather(rows, ids)

    wrapped, runs = watched(step)
    for _ in range(2):
        assert_array_equal(wrapped(tf.constant(["b", "z"])), rows.numpy()[[2, 1]])
        assert_faithful(runs[-1])


def test_a_backward_fault_in_a_loop_is_reported_at_its_forward_line():
    def program():
        w = tf.Variable([3.0, 2.0])

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                total = 0.0
                for n in tf.range(3.0):
                    total += tf.reduce_sum(tf.sqrt(w - n))  # origin
            w.assign_sub(0.1 * tape.gradient(total, w))

        step()

    origin = check(program)["origin"]
    assert (origin["phase"], origin["line"], origin["run"]) == ("backward", marked_line(program), 1)


def test_a_random_fault_is_explained_from_the_programs_own_draw():
    def program():
        root = tf.function(lambda: tf.sqrt(tf.random.uniform([1000]) - 0.01))  # origin
        root()

    assert check(program)["origin"]["op"] == "Sqrt"


def test_a_mask_is_no_fault():
    def program():
        attend = tf.function(lambda x: tf.nn.softmax(tf.where([True, False], x, float("-inf"))))
        attend(tf.ones(2)).numpy()

    assert check(program)["verdict"] == "healthy"


def test_an_error_keeps_its_type_and_is_traced_to_its_op():
    @tf.function
    def look_up(batches):
        return tf.gather([1.0, 2.0], next(batches))  # origin

    def program():
        batches = iter(tf.data.Dataset.range(5))
        for _ in range(5):
            look_up(batches)

    finding = check(program)
    assert (finding["verdict"], finding["origin"]["op"], finding["origin"]["run"]) == ("error", "GatherV2", 3)
    assert finding["origin"]["line"] == marked_line(look_up.python_function)
    with pytest.raises(tf.errors.InvalidArgumentError, match="not in"):
        watched(look_up)[0](iter(tf.data.Dataset.range(7, 9)))


def test_a_fault_made_eagerly_is_followed_out_of_the_function():
    def program():
        total = tf.function(tf.reduce_sum)
        total(tf.ones(2))
        total(tf.math.log(tf.constant([1.0, -1.0])))  # origin

    origin = check(program)["origin"]
    assert (origin["op"], origin["line"], origin["run"]) == ("Log", marked_line(program), 2)


def test_a_loaded_model_is_watched(tmp_path):
    module = tf.Module()
    module.w = tf.Variable([1.0, 2.0])
    module.scale = tf.function(lambda x: x * module.w, input_signature=[tf.TensorSpec([2])])
    tf.saved_model.save(module, str(tmp_path))
    loaded = tf.saved_model.load(str(tmp_path))
    wrapped, runs = watched(loaded.signatures["serving_default"])
    assert_array_equal(wrapped(x=tf.ones(2))["output_0"], [1, 2])
    assert_faithful(runs[0])
    assert "Mul" in [each.node.op for each in runs[0].executions]


@pytest.mark.parametrize("limit", [100.0, 2.0])
def test_a_loop_over_a_dataset_is_seen_inside(limit):
    w = tf.Variable(0.0, name="w")

    @tf.function
    def epoch(batches):
        total = 0.0
        for x, y in batches:
            total += w.assign_add(x) * y
            if total > limit:
                break
        return total

    wrapped, runs = watched(epoch)
    total = wrapped(tf.data.Dataset.from_tensor_slices(([1.0, 2.0, 3.0], [1.0, 1.0, 2.0])))
    assert (float(total), float(w)) == ((16, 6) if limit > 16 else (4, 3))
    assert_faithful(runs[0])
    assert [tensor.iteration for tensor in runs[0].named("w:0")][1:3] == [(0,), (1,)]


def test_a_fault_in_a_loop_over_a_dataset_names_its_iteration():
    def program():
        w = tf.Variable(1.0)

        @tf.function
        def epoch():
            for x in tf.data.Dataset.from_tensor_slices([4.0, 1.0, -1.0, 9.0]):
                with tf.GradientTape() as tape:
                    loss = w * tf.sqrt(x)  # origin
                w.assign_sub(tape.gradient(loss, w))

        epoch()

    origin = check(program)["origin"]
    assert (origin["op"], origin["line"], origin["iteration"]) == ("Sqrt", marked_line(program), 2)


def test_watching_every_step_leaves_the_bits_of_a_graph_that_tensorflow_rewrites():
    def trained(wrap):
        w = tf.Variable(np.random.default_rng(0).normal(size=(3, 64)).astype("float32"))

        @tf.function(autograph=False)
        def step(x):
            # TensorFlow turns the division into a product, and the chain of sums into one AddN.
            w.assign((w / 3.0 + x) + (w * x + w) + x * x)

        step = wrap(step)
        for x in np.random.default_rng(1).normal(scale=0.1, size=(7, 3, 64)).astype("float32"):
            step(x)
        return w.numpy()

    np.testing.assert_array_equal(trained(lambda step: watched(step)[0]), trained(lambda step: step))


def test_a_seeded_stream_that_began_before_wrap_goes_on():
    def drawing():
        return tf.function(lambda: tf.random.uniform([2], seed=3), autograph=False)

    plain, function = drawing(), drawing()
    wrapped, runs = watched(function)
    drawn = [each().numpy() for each in (function, wrapped, wrapped, function)]
    np.testing.assert_array_equal(drawn, [plain().numpy() for _ in drawn])
    assert "Wrap it before its first call" in runs[0].notices[0]


def test_a_wrapped_method_has_variables_for_each_instance_and_is_saved(tmp_path):
    class Scale(tf.Module):
        factor = None

        @tf.function(input_signature=[tf.TensorSpec([2])])
        def __call__(self, x):
            if self.factor is None:
                self.factor = tf.Variable(3.0)
            return x * self.factor

        __call__, runs = watched(__call__)

    runs = Scale.runs
    del Scale.runs
    for model in (Scale(), Scale()):
        assert_array_equal(model(X), X * 3)
    assert len(runs) == 2
    tf.saved_model.save(model, str(tmp_path))
    assert_array_equal(tf.saved_model.load(str(tmp_path))(X), X * 3)
