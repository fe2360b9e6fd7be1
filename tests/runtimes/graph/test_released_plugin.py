"""A plug-in that uses the names of the first release must keep working. Do not update this one."""

import numpy as np
from numpy.testing import assert_array_equal

import tfdbg_cli
from tfdbg_cli.plugin import GRAPH_CAPABILITIES, GraphCall, GraphDecorator, Meaning, Node, Runtime, Wrapper, drive

RUNTIME = Runtime("released", GRAPH_CAPABILITIES)


def apply(op, value):
    with np.errstate(all="ignore"):
        return getattr(np, op)(value)


class Model:
    def run(self, x):
        return apply("tanh", apply("log", x))


class Call(GraphCall):
    runtime = RUNTIME
    fetches = "tanh"

    def __init__(self, model, x):
        self.model, self.x = model, x

    def feeds(self):
        return {"x": self.x}

    def weights(self):
        return {}

    def nodes(self):
        return [
            Node("log", "log", Meaning.LOG, ["x"], ["log"]),
            Node("tanh", "tanh", meaning=Meaning.SQUASH, inputs=["log"], outputs=["tanh"]),
        ]

    def run(self):
        return self.model.run(self.x)

    def outputs(self, result):
        return {"tanh": result}

    def package(self, outputs):
        return outputs["tanh"]

    def trace(self, tracer):
        tensor = tracer.stored("x")
        for node in tracer.nodes:
            op = {Meaning.LOG: "log", Meaning.SQUASH: "tanh"}[node.meaning]
            (output,) = tracer.execute(node, [tensor], lambda values, op=op: [apply(op, values[0])])
            tracer.release(tensor)
            tensor = output
        return {"tanh": tensor}


class WrappedModel(Wrapper):
    def run(self, x):
        return drive(Call(self._target, x), self._attachment.observer)


class Decorator(GraphDecorator):
    runtime = RUNTIME

    def __init__(self, options):
        pass

    def decorate(self, target, attachment):
        return WrappedModel(target, attachment)


def test_plugin_explains_a_nan_and_returns_the_plain_result(monkeypatch, capsys):
    registry = tfdbg_cli.DebugGraphDecoratorRegistry
    monkeypatch.setattr(registry, "_factories", dict(registry._factories))
    registry.register_factory("released", Decorator)
    model = tfdbg_cli.wrap(Model(), runtime="released", commands=["run", "why"])
    assert_array_equal(model.run(np.array([1.0, -1.0])), [0, np.nan])
    assert "log of a negative" in capsys.readouterr().out


def test_meaning_reads_and_sets_the_kind():
    node = Node("tanh", "tanh", meaning=Meaning.SQUASH)
    assert node.meaning is node.kind is Meaning("squash")
    node.meaning = Meaning.LOG
    assert node.kind is Meaning.LOG
    assert Node("other", "other").meaning is Meaning.OTHER
