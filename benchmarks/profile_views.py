"""How soon the profile of a very large graph opens."""

import time
from collections.abc import Iterator

from benchmarks.harness import Figure
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.profile import Profile, Timing
from tfdbg_cli.trace.run import Capability, Run, Runtime

NODES = 100_000


def large_run() -> Run:
    run = Run(Runtime("chain", Capability.PROFILE), number=1, finished=True)
    tensor, timings = Tensor("x", "float32", (8, 64)), []
    for count in range(NODES):
        name = f"block{count // 1000}/layer{count // 10}/add{count}"
        source, tensor = tensor, Tensor(name, "float32", (8, 64))
        run.add(Execution(Node(name, f"Op{count % 20}", OpKind.ADD), [source, source], [tensor]))
        timings.append(Timing(name, "Add", (name,), count, 1 + count % 7))
    run.profile = Profile(4 * NODES, timings, "Made up")
    return run


def measure() -> Iterator[Figure]:
    screen = Screen(120, 40, color=True, scrolls=True)
    for line in ("profile scope", "profile graph", "profile code", "profile op", "list_profile"):
        run = large_run()
        shell = Shell(Debugger.of_runs([run], run), all_commands())
        start = time.process_time()
        output = shell.execute(line, screen)
        assert output.ok and all(row.text for row in output.lines[: screen.height])
        yield Figure(f"`{line}` of 100,000 nodes opens", time.process_time() - start, "s", at_most=1)
