"""How long a screenful takes, of a tensor of 100 million elements and of a run of 100,000 nodes."""

import statistics
import time
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from benchmarks.harness import Figure
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.inspect import hexdump, nodes, tensor_list, tensor_print
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.model import Execution, Node, Role, Tensor
from tfdbg_cli.trace.run import Capability, Graph, Run, Runtime

_SCREEN = Screen(120, 40, color=True, scrolls=True)
_NODES = 100_000
_LIMIT_MS = 50


def _large_run() -> Run:
    numbers = np.random.default_rng(0)
    large = Tensor.of("large", numbers.random((10_000, 10_000), np.float32), Role.FEED)
    small = Tensor.of("small", numbers.normal(size=(8, 8)))
    graph = Graph()
    run = Run(Runtime("numpy", Capability.VALUES), feeds={"large": large}, load_graph=lambda: graph, number=1)
    previous = large
    for count in range(_NODES):
        name = f"/layer.{count // 50}/op_{count % 50}"
        tensor = replace(small, name=f"{name}_output_0", stats=replace(small.statistics()))
        run.add(Execution(Node(name, "Relu", inputs=[previous.name], outputs=[tensor.name]), [previous], [tensor]))
        previous = tensor
    graph.nodes = [execution.node for execution in run.executions]
    run.watched = run.finished = True
    return run


def _milliseconds(shell: Shell, line: str, repeats: int = 5) -> float:
    """To run a command and make the lines of its last page."""
    times = []
    for _ in range(repeats):
        start = time.process_time()
        output = shell.execute(line, _SCREEN)
        page = list(output.lines[-_SCREEN.height :])
        times.append((time.process_time() - start) * 1000)
        assert output.ok, page
    return statistics.median(times)


def measure() -> Iterator[Figure]:
    run = _large_run()
    commands = [command for family in (hexdump, nodes, tensor_list, tensor_print) for command in family.COMMANDS]
    shell = Shell(Debugger.of_runs([run], run), commands)
    middle = "/layer.1000/op_0"
    for line in ("pt large", "pt large -a", "pt large[::-1, 1::2] -a", "x large -a"):
        yield Figure(f"100 million elements: {line}", _milliseconds(shell, line), "ms", at_most=_LIMIT_MS)
    for line in ("lt", "lt -r", f"pt {middle}_output_0", f"li -r {middle}", f"ni {middle}", f"lo -r {middle}"):
        yield Figure(f"100,000 nodes: {line}", _milliseconds(shell, line), "ms", at_most=_LIMIT_MS)
    # The first ni or lo of a run indexes who reads what, and the figures above are medians.
    run.indexes.clear()
    yield Figure("100,000 nodes: the first ni of a run", _milliseconds(shell, f"ni {middle}", repeats=1), "ms")
