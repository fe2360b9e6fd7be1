"""The commands on real runtimes."""

import io
import random

import numpy as np
import onnx
import onnxruntime
import pytest
from numpy.testing import assert_allclose

from tests import onnx_models, real_models
from tests.handlers.viewer import FULL_SCREEN
from tests.support import debug
from tfdbg_cli import RichTextLines
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.wrap import decorate

READ_ONLY = ("lt", "pt", "pf", "plot", "x", "ni", "li", "lo", "ls", "ps", "bt")


def onnx_loop():
    model = onnx_models.countdown()
    return model.session, model.run


def silero():
    return onnxruntime.InferenceSession(real_models.silero()), lambda session: session.run(
        None, real_models.silero_feed()
    )


def torch_step():
    torch = pytest.importorskip("torch")
    model = torch.nn.Sequential(torch.nn.Linear(3, 4), torch.nn.ReLU(inplace=True), torch.nn.Linear(4, 1))
    optimizer = torch.optim.Adam(model.parameters())

    def step(x):
        (model(x) * 0).sqrt().mean().backward()
        optimizer.step()

    return step, lambda wrapped: wrapped(torch.ones(2, 3))


def jax_scan():
    jax = pytest.importorskip("jax")

    def loss(x):
        return jax.numpy.log(jax.lax.scan(lambda total, item: (total * item, total), 1.0, x)[1]).sum()

    return jax.jit(jax.value_and_grad(loss)), lambda wrapped: wrapped(jax.numpy.array([2.0, -1.0, 3.0]))


def click_around(shell, clicks):
    """What each click gave: its command, and the text if it failed."""
    pending, outcomes, chooser = ["ls", "lt -a"], {}, random.Random(0)
    while pending and len(outcomes) < clicks:
        command = pending.pop(chooser.randrange(len(pending)))
        output = shell.execute(command, FULL_SCREEN)
        lines = list(output.lines[:120])
        text = "\n".join(line.text for line in lines)
        outcomes[command] = None if output.ok and not getattr(output.lines, "failed", False) else text
        links = dict.fromkeys(span.command for line in lines for span in line.spans if span.command)
        pending += [link for link in links if link.split()[0] in READ_ONLY and link not in [*outcomes, *pending]]
    return outcomes


@pytest.mark.parametrize("program", [onnx_loop, silero, torch_step, jax_scan])
@pytest.mark.parametrize("moves", [[], ["step -t 3"], ["run"]], ids=["run-start", "mid-step", "run-end"])
def test_every_link_leads_somewhere(program, moves):
    target, call = program()
    session = Session(Options(commands=[*moves, "click"], json=True, stream=io.StringIO()))
    outcomes = {}

    def click(args, screen_info=None):
        outcomes.update(click_around(session.shell, 80))
        return RichTextLines()

    session.shell.register_command_handler("click", click, "")
    try:
        call(decorate(target, session.attach()))
    finally:
        session.close()
    assert len(outcomes) > 5
    assert {command: text for command, text in outcomes.items() if text} == {}


def test_minilm_values_are_onnx_runtimes_own():
    name, feed = "/encoder/layer.3/attention/self/Softmax_output_0", real_models.minilm_feed(length=8)
    model = onnx.load(real_models.minilm())
    model.graph.output.append(onnx.ValueInfoProto(name=name))
    (expected,) = onnxruntime.InferenceSession(model.SerializeToString()).run([name], feed)
    commands = ["run", f"pt {name}[0, -1, ..., :5]", f"ev `{name}`.max(axis=-1)", f"lt -n {name}"]
    session = onnxruntime.InferenceSession(real_models.minilm())
    _, (_, printed, evaluated, listed) = debug(session, commands, lambda wrapped: wrapped.run(None, feed))
    assert_allclose(printed["data"]["values"], expected[0, -1, ..., :5], atol=1e-5)
    assert_allclose(evaluated["data"]["values"], expected.max(axis=-1), atol=1e-5)
    assert listed["data"][0]["std"] == pytest.approx(np.std(expected), rel=1e-4)
