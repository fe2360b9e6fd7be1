"""Writes the smallest program that shows a fault without tfdbg."""

import shutil
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Annotated

from tfdbg_cli.core.errors import BadArguments, Unsupported, writing
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.arguments import find_node, node_names
from tfdbg_cli.handlers.explain.diff import shown_origin
from tfdbg_cli.handlers.render.formatting import byte_size
from tfdbg_cli.handlers.render.layout import dim, pack_lines, wrapped
from tfdbg_cli.recording.runs import find_run
from tfdbg_cli.shell.declare import ArgumentKind, command
from tfdbg_cli.shell.kinds import as_typed, parse_path
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Style
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import compiler_of, fused_nodes
from tfdbg_cli.trace.run import Reproduction, Run
from tfdbg_cli.trace.run_names import run_name

Writer = Callable[[Path], Reproduction]
NodeOrFolder = Annotated[str, ArgumentKind("[NODE] DIR", as_typed, node_names)]


@command(family="Explain")
def repro(debugger: Debugger, first: NodeOrFolder, folder: Path | None = None) -> Output:
    """Write one node, the values that it read and a script that runs it into DIR, and run that to confirm the fault.

    NODE is by default the origin that `why` names, or else that of the last `diff`, or else where the stepper stands.
    DIR must be new or empty. What is written does not need tfdbg.
    """
    name, folder = (first, folder) if folder else (None, parse_path(first))
    execution, write = _subject(debugger, name)
    reproduction = _written(write, folder)
    files = [f"{file.name} ({byte_size(file.stat().st_size)})" for file in reproduction.files]
    screen = Screen(80, 24, color=False)
    if reproduction.shows_fault:
        verdict = wrapped("tfdbg ran the script, which shows the fault:", screen, style=Style.GOOD)
    else:
        verdict = wrapped("tfdbg ran the script, which does not show the fault:", screen, style=Style.WARNING)
    lines = [
        RichLine(f"Wrote {execution.node.name} ({execution.node.op}) to {folder}"),
        *pack_lines([dim(file) for file in files], screen, 2),
        *verdict,
        RichLine(dim(f"  $ {reproduction.command}")),
        *wrapped(reproduction.outcome, screen, 2),
    ]
    data = {
        "node": execution.node.name,
        "files": [str(file) for file in reproduction.files],
        "command": reproduction.command,
        "shows_fault": reproduction.shows_fault,
        "outcome": reproduction.outcome,
    }
    return Output(lines, data)


def _subject(debugger: Debugger, name: str | None) -> tuple[Execution, Writer]:
    run = debugger.run
    node = None if name is None else find_node(run, name)
    for origin in debugger.finding().origins:
        if origin.execution and (node is None or origin.execution.node is node):
            return _node_writer(_run_of(debugger, origin.execution), origin.execution)
    if found := _difference_writer(debugger, node.name if node else None):
        return found
    here = debugger.execution if run is debugger.live_run else None
    if here and node in (None, here.node):
        return _node_writer(run, here)
    if node is None:
        raise BadArguments(f"{run_name(run).capitalize()} has no fault to write out. Name a node: repro NODE DIR")
    executions = run.executions_of(node)
    if not executions:
        raise BadArguments(f"{node.name} has not run in {run_name(run)}. (step or run first)")
    faulty = (
        execution
        for execution in executions
        if execution.error or any(tensor.is_nonfinite() for tensor in execution.outputs)
    )
    return _node_writer(run, next(faulty, executions[-1]))


def _run_of(debugger: Debugger, execution: Execution) -> Run:
    """The run that holds an execution, which may be earlier than the one shown."""
    run = debugger.run
    if (execution.run_number, execution.rank) == (run.number, run.rank):
        return run
    return find_run(debugger.runs, execution.run_number, execution.rank) or run


def _node_writer(run: Run, execution: Execution) -> tuple[Execution, Writer]:
    if compiler_of(execution.node):
        raise Unsupported(
            "Only the compiled code has this fault, so the op alone would not show it. "
            "(tfdbg diff --compiled SCRIPT shows it)"
        )
    if fused_nodes(execution.node) is not None:
        raise Unsupported(
            "Only the optimised graph has this fault, so a node alone would not show it. "
            "(print_tensor -w saves the kernel's inputs)"
        )
    if run.runtime.export is None:
        raise Unsupported(
            f"repro needs the live program, on a runtime that can write a node out, and this {run.runtime.name} run "
            "cannot. (print_tensor -w saves a node's inputs)"
        )
    return execution, partial(run.runtime.export, run, execution)


def _difference_writer(debugger: Debugger, name: str | None) -> tuple[Execution, Writer] | None:
    comparison = debugger.comparison
    region = comparison.origin if comparison else None
    execution = comparison.node_of(region) if comparison and region else None
    if comparison is None or region is None or execution is None:
        return None
    if name is not None and (name != execution.node.name or shown_origin(debugger) is None):
        return None
    run, pair = comparison.subject.run, region.pair
    executions = region.ours.executions
    if not (run.runtime.export_difference and executions and executions[-1] is pair.subject.producer):
        return _node_writer(comparison.side_of(region).run, execution)
    expected = region.expected() if pair.fits else pair.reference.value()
    return execution, partial(run.runtime.export_difference, run, executions, pair.subject, expected)


def _written(write: Writer, folder: Path) -> Reproduction:
    """If the writing fails, the folder is left as it was found."""
    existed = folder.exists()
    if existed and (not folder.is_dir() or any(folder.iterdir())):
        raise BadArguments(f"{folder} is not an empty folder, and repro never overwrites. Give a new one.")
    try:
        with writing(folder):
            folder.mkdir(parents=True, exist_ok=True)
            return write(folder)
    except BaseException:
        with suppress(OSError):
            for path in folder.iterdir():
                shutil.rmtree(path) if path.is_dir() else path.unlink()
            if not existed:
                folder.rmdir()
        raise


COMMANDS = [repro]
