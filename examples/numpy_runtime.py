"""A tiny graph runtime on numpy, and the adapter that gives it every tfdbg command.

A package would register the adapter in its pyproject.toml, under its own top-level name:

    [project.entry-points."tfdbg.runtimes"]
    numpy_runtime = "numpy_runtime:Decorator"
"""

import numpy as np

import tfdbg_cli
from tfdbg_cli.plugin import GRAPH_CAPABILITIES, GraphCall, Node, OpKind, Runtime, RuntimeAdapter, Wrapper, drive

RUNTIME = Runtime("numpy", GRAPH_CAPABILITIES)
KINDS = {"add": OpKind.ADD, "matmul": OpKind.MATMUL, "log": OpKind.LOG, "maximum": OpKind.ELEMENTWISE}


def apply(op, values):
    with np.errstate(all="ignore"):
        return getattr(np, op)(*values)


class Program:
    """The runtime. An instruction is (name, numpy function, input names). The last one gives the result."""

    def __init__(self, instructions, weights):
        self.instructions, self.weights = instructions, weights

    def run(self, **feed):
        values = {**self.weights, **feed}
        for name, op, inputs in self.instructions:
            values[name] = apply(op, [values[read] for read in inputs])
        return values[name]


class Call(GraphCall):
    runtime = RUNTIME

    def __init__(self, program, feed):
        self.program, self.feed, self.fetches = program, feed, program.instructions[-1][0]

    def feeds(self):
        return self.feed

    def weights(self):
        return self.program.weights

    def nodes(self):
        return [Node(name, op, KINDS.get(op, OpKind.OTHER), ins, [name]) for name, op, ins in self.program.instructions]

    def run(self):
        return self.program.run(**self.feed)

    def outputs(self, result):
        return {self.fetches: result}

    def package(self, outputs):
        return outputs[self.fetches]

    def trace(self, tracer):
        made = {}
        for node in tracer.nodes:
            inputs = [made.get(name) or tracer.stored(name) for name in node.inputs]
            (made[node.name],) = tracer.execute(node, inputs, lambda values, op=node.op: [apply(op, values)])
        return {self.fetches: made[self.fetches]}


class WrappedProgram(Wrapper):
    def run(self, **feed):
        return drive(Call(self._target, feed), self._attachment.observer)


class Decorator(RuntimeAdapter):
    runtime = RUNTIME

    def __init__(self, options):
        pass

    def decorate(self, target, attachment):
        return WrappedProgram(target, attachment)


if __name__ == "__main__":
    tfdbg_cli.DebugGraphDecoratorRegistry.register_factory("numpy_runtime", Decorator)
    instructions = [
        ("scores", "matmul", ["x", "w"]),
        ("log_scores", "log", ["scores"]),
        ("y", "add", ["log_scores", "b"]),
    ]
    program = Program(instructions, {"w": np.array([[1.0, -2.0], [3.0, 0.5]]), "b": np.ones(2)})
    print(tfdbg_cli.wrap(program, runtime="numpy_runtime").run(x=np.array([[1.0, 2.0]])))
