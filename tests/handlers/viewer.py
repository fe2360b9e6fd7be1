"""Runs written out by hand, and a shell to look at them with."""

import json

import numpy as np

from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.inspect import evaluate, hexdump, nodes, plot, tensor_list, tensor_print
from tfdbg_cli.handlers.source import backtrace, source_list, source_print
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.model import Execution, Node, Role, Tensor
from tfdbg_cli.trace.run import Capability, Graph, Run, Runtime
from tfdbg_cli.trace.values import as_value

FULL_SCREEN = Screen(80, 20, color=True, scrolls=True)
BATCH = Screen(80, 20, color=False)
_MODULES = (backtrace, evaluate, hexdump, nodes, plot, source_list, source_print, tensor_list, tensor_print)


def new_run(feeds=None, weights=None, number=1):
    graph = Graph(weights={name: Tensor.of(name, value, Role.WEIGHT) for name, value in (weights or {}).items()})
    fed = {name: Tensor.of(name, value, Role.FEED) for name, value in (feeds or {}).items()}
    runtime = Runtime("numpy", Capability.VALUES | Capability.SOURCE)
    return Run(runtime, feeds=fed, load_graph=lambda: graph, number=number, watched=True, finished=True)


def add(run, name, value, inputs=(), op="Op", node=None, iteration=(), version=0):
    tensor = Tensor.of(name, as_value(value))
    tensor.iteration, tensor.version = iteration, version
    tensor.statistics()
    read = [run.named(input_name)[-1] for input_name in inputs]
    run.add(Execution(node or Node(f"make_{name}", op), read, [tensor], iteration))
    return tensor


def run_of(**values):
    run = new_run()
    for name, value in values.items():
        add(run, name, value)
    return run


class Viewer:
    def __init__(self, run, screen=FULL_SCREEN, earlier=()):
        self.screen = screen
        commands = [command for module in _MODULES for command in module.COMMANDS]
        self.shell = Shell(Debugger.of_runs([*earlier, run], run), commands)

    def output(self, line):
        output = self.shell.execute(line, self.screen)
        assert output.ok, text_of(output)
        return output

    def text(self, line):
        text = text_of(self.output(line))
        assert "cannot be shown" not in text
        return text

    def data(self, line):
        data = self.output(line).data
        return json.loads(dumps(data() if callable(data) else data))

    def values(self, line):
        return np.array(self.data(line)["values"])

    def error(self, line):
        output = self.shell.execute(line, self.screen)
        assert not output.ok
        assert "Traceback" not in text_of(output)
        return text_of(output)

    def links(self, line):
        return {span.text: span.command for row in self.output(line).lines for span in row.spans if span.command}

    def styled(self, line, style):
        return [span.text.strip() for row in self.output(line).lines for span in row.spans if span.style is style]


def text_of(output):
    return "\n".join(line.text for line in output.lines)
