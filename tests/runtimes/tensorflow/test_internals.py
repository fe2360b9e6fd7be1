"""What the adapter assumes of TensorFlow's private parts. After an upgrade, a failure here names what changed."""

import importlib
import inspect
import sys

import numpy as np
import pytest
import tensorflow as tf
from tensorflow.python import pywrap_tfe
from tensorflow.python.client.session import BaseSession
from tensorflow.python.eager import backprop, context, core, record
from tensorflow.python.framework import ops
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.util import _pywrap_util_port

from tests.runtimes.tensorflow.programs import collect
from tfdbg_cli import TfdbgError
from tfdbg_cli.runtimes.tensorflow import hooks

v1 = tf.compat.v1


def use_everything():
    w = tf.Variable(1.0)
    with tf.GradientTape() as tape:
        y = tf.function(tf.sin)(tf.convert_to_tensor(w)) + tf.raw_ops.AddN(inputs=[w, tf.constant(1.0)])
    tape.gradient(y, w).numpy()
    with tf.Graph().as_default(), v1.Session() as session:
        x = v1.placeholder(tf.float32, [])
        session.make_callable(tf.gradients(x * x, x), [x])(1)
        session.partial_run_setup(x * 2, [x])


@pytest.fixture(scope="module")
def reached():
    names = set()

    def spy(name, original):
        return lambda *args, **kwargs: names.add(name) or original(*args, **kwargs)

    with pytest.MonkeyPatch.context() as patch:
        for owner, name, _ in hooks.PATCHED:
            patch.setattr(owner, name, spy(name, getattr(owner, name)))
        use_everything()
    return names


@pytest.mark.parametrize("name", [name for _, name, _ in hooks.PATCHED])
def test_tensorflow_calls_what_we_patch(reached, name):
    assert name in reached


def test_no_patch_is_left_behind():
    before = [vars(owner)[name] for owner, name, _ in hooks.PATCHED]
    assert collect(use_everything)[1]
    assert [vars(owner)[name] for owner, name, _ in hooks.PATCHED] == before


def test_an_op_falls_back_to_the_slow_path(monkeypatch):
    def refuse(*arguments):
        asked.append(arguments[1:3])
        raise core._FallbackException

    asked = []
    monkeypatch.setattr(pywrap_tfe, "TFE_Py_FastPathExecute", refuse)
    assert (int(tf.multiply(3, 2, name="twice")), asked) == (6, [("Mul", "twice")])


def test_a_tape_hands_the_registered_function_the_attributes_that_it_was_given():
    seen, x, attrs = [], tf.constant(1.0), ("T", tf.float32)
    with tf.GradientTape() as tape:
        tape.watch(x)
        assert record.could_possibly_record()
        backprop.record_gradient("Neg", [x], attrs, [y := tf.constant(-1.0)])
    pywrap_tfe.TFE_Py_RegisterGradientFunction(lambda op, given, *rest: seen.append(given) or [x])
    try:
        tape.gradient(y, x)
    finally:
        pywrap_tfe.TFE_Py_RegisterGradientFunction(backprop._gradient_function)
    assert seen[0] is attrs


def test_a_value_read_from_a_variable_shares_memory_and_survives_an_update():
    w = tf.Variable(tf.ones(100))
    value = w.read_value()._numpy_internal()
    assert np.shares_memory(value, w.read_value()._numpy_internal())
    w.assign_add(tf.ones(100))
    assert value.sum() == 100


def test_only_a_variables_handle_has_a_name_and_it_knows_its_dtype():
    handle = tf.Variable(1, name="w").handle
    assert handle._name == "w:0"
    assert resource_variable_ops.get_eager_safe_handle_data(handle).shape_and_type[0].dtype == tf.int32
    assert not hasattr(iter(tf.data.Dataset.range(1))._iterator_resource, "_name")


def test_a_loop_gives_its_body_as_a_graph_whose_ops_know_their_source():
    graph = tf.function(lambda: tf.while_loop(lambda n: n < 2, lambda n: [n + 1], [0])).get_concrete_function().graph
    loop = next(op for op in graph.get_operations() if op.type == "StatelessWhile")
    body = graph._get_function(loop.get_attr("body").name)
    add = next(op for op in body.graph.get_operations() if op.type == "AddV2")
    assert body.cached_definition == context.context().get_function_def(body.name.decode())
    assert __file__ in [frame.filename for frame in add.traceback]
    assert not add._is_stateful


def test_a_graph_notes_the_op_that_a_gradient_comes_from():
    with tf.Graph().as_default():
        x = tf.constant(1.0)
        y = tf.sin(x)
        assert tf.gradients(y, x)[0].op._original_op is y.op
        assert ops._gradient_registry.lookup("Sin").__name__ == "_SinGrad"


def test_a_session_runs_flat_lists_through_one_method():
    parameters = ["self", "handle", "target_list", "fetch_list", "feed_dict", "options", "run_metadata"]
    assert list(inspect.signature(BaseSession._do_run).parameters) == parameters


def test_tensorflow_says_whether_onednn_is_on():
    assert isinstance(_pywrap_util_port.IsMklEnabled(), bool)


def test_a_version_that_lacks_something_gets_a_clear_message(monkeypatch):
    package = "tfdbg_cli.runtimes.tensorflow"
    for name in ("adapter", "wrappers", "hooks", "internals"):
        monkeypatch.delitem(sys.modules, f"{package}.{name}")
        monkeypatch.delattr(sys.modules[package], name)
    monkeypatch.delattr(pywrap_tfe, "TFE_Py_FastPathExecute")
    with pytest.raises(TfdbgError, match=r"lacks something .*TFE_Py_FastPathExecute.* Install TensorFlow 2"):
        importlib.import_module(f"{package}.adapter")
