import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from tests import real_models
from tests.runtimes.onnx.watching import session_of, trace, value
from tests.support import Collector
from tfdbg_cli.runtimes.onnx.files import open_model
from tfdbg_cli.trace.control import Level, Plan

UNOPTIMIZED = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
MODELS = {
    "minilm": lambda: real_models.minilm_feed(2, 16),
    "minilm_int8": lambda: real_models.minilm_feed(2, 16),
    "piper": lambda: real_models.piper_feed(4, noise=False),
    "silero": real_models.silero_feed,
}


@pytest.mark.parametrize("name", MODELS)
def test_values_match_the_runtime_with_every_tensor_made_an_output(name):
    path, feed = getattr(real_models, name)(), MODELS[name]()
    model = onnx.load(path)
    names = [each for node in model.graph.node if node.op_type != "Constant" for each in node.output]
    del model.graph.output[:]
    model.graph.output.extend(onnx.ValueInfoProto(name=each) for each in names)
    expected = session_of(model.SerializeToString(), graph_optimization_level=UNOPTIMIZED).run(None, feed)
    run = trace(session_of(path, graph_optimization_level=UNOPTIMIZED), feed, Plan(Level.VALUES, budget=1 << 30))
    for each, theirs in zip(names, expected, strict=True):
        scale = np.abs(theirs[np.isfinite(theirs)].astype(float)).max(initial=0)
        assert_allclose(value(run, each), theirs, rtol=1e-3, atol=min(1e-4 * scale, 1e-2), err_msg=each)


@pytest.mark.parametrize("name", ["minilm", "piper", "silero"])
def test_made_up_inputs_run_and_raise_no_alarm(name):
    collector = Collector(Plan(Level.CHECK))
    outputs = open_model(getattr(real_models, name)(), [], []).call(collector)
    assert all(np.isfinite(output).all() for output in outputs)
    assert "seeded" in collector.runs[0].notices[0]


def test_one_shape_sets_the_batch_of_a_recurrent_state():
    assert open_model(real_models.silero(), [], ["input=3x576"]).feed["state"].shape == (2, 3, 128)


def test_silero_is_followed_into_its_branches():
    run = trace(session_of(real_models.silero()), real_models.silero_feed())
    assert "Conv" in {each.node.op for each in run.executions if "then_branch" in each.node.name}
