"""`tfdbg diff A B`: one screen that names the node where two runs part."""

import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path

from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.origin.finding import Verdict
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.diff import sides
from tfdbg_cli.app.diff.comparison import compare_sides
from tfdbg_cli.app.diff.sides import Taken
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.core.errors import BadArguments, BadInput, Unsupported
from tfdbg_cli.handlers.explain.diff_screen import comparison_lines
from tfdbg_cli.runtimes.adapter import optimization_allowed
from tfdbg_cli.runtimes.onnx.host import ONNX_RUNTIME, Host
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.values import Value
from tfdbg_cli.ui.json_output import dumps
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of


def run(arguments: Namespace) -> int:
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    with own_stdout(arguments.json) as stream, ExitStack() as cleanup:
        first, second = _take_sides(arguments, cleanup)
        comparison = compare_sides(first, second, tolerance)
        status = int(comparison.verdict is not Verdict.SAME)
        if arguments.commands or (arguments.ui != "auto" and not arguments.json):
            from tfdbg_cli.app.diff.prompt import open_comparison
            from tfdbg_cli.app.session import Options

            options = Options(ui=arguments.ui, commands=arguments.commands, json=arguments.json, stream=stream)
            return status if open_comparison(comparison, options) else 2
        if arguments.json:
            print_lines([RichLine(dumps(comparison.to_json()))], stream)
            return status
        print_lines(comparison_lines(comparison, screen_of(stream)), stream)
        if status and is_terminal(sys.stdin) and is_terminal(stream):
            print("To look closer, or to step from there, add --ui curses.", file=stream)
        return status


def _take_sides(arguments: Namespace, cleanup: ExitStack) -> tuple[Taken, Taken]:
    targets = [arguments.first, arguments.second or arguments.first]
    kinds = [sides.kind_of_side(target) for target in targets]
    _check_options(arguments, kinds)
    optimize = not arguments.no_optimize and optimization_allowed()
    against_itself = not (arguments.second or arguments.reference or arguments.tvm)
    taken: dict[int, Taken] = {}
    hosts: dict[int, Host] = {}
    for place, (target, kind) in enumerate(zip(targets, kinds, strict=True)):
        if kind is TargetKind.MODEL:
            fused = bool(place) if against_itself else optimize
            hosts[place] = sides.host_of(ModelSource(Path(target)), fused, bool(place and arguments.reference))
        elif kind is TargetKind.SCRIPT:
            taken[place] = sides.take_script(target, cleanup, optimize)
        else:
            taken[place] = sides.take_recording(target)
    notices: list[str] = []
    feed = _feed(arguments, list(hosts.values()), list(taken.values()), notices) if hosts else {}
    for place, host in hosts.items():
        if place and arguments.tvm:
            taken[place] = sides.take_compiled(targets[place], host, feed)
        elif place and against_itself:
            if host.runtime is not ONNX_RUNTIME:
                raise Unsupported("Only ONNX Runtime optimises a model, and it is not installed. Give a second side.")
            taken[place] = sides.take_optimised(targets[place], host, feed)
        else:
            taken[place] = sides.take_model(targets[place], host, feed, notices)
    return taken[0], taken[1]


def _check_options(arguments: Namespace, kinds: list[TargetKind]) -> None:
    if arguments.reference and arguments.tvm:
        raise BadArguments("--reference and --tvm each say how to run B. Give one of them.")
    if kinds[1] is not TargetKind.MODEL and (arguments.reference or arguments.tvm):
        raise BadArguments("--reference and --tvm need an ONNX model as B, or as the only side.")
    if kinds[1] is not TargetKind.MODEL and not arguments.second:
        raise BadArguments("Only an ONNX model can be compared with itself. Give a second script or recording.")
    if TargetKind.MODEL not in kinds and (arguments.feed or arguments.shape):
        raise BadInput("--feed and --shape are for a model; scripts and recordings have their own inputs.")


def _feed(arguments: Namespace, hosts: list[Host], others: list[Taken], notices: list[str]) -> dict[str, Value]:
    """From files, which may use either model's names; or else the other side's; or else made up."""
    from tfdbg_cli.runtimes.onnx.feeds.reading import read_feeds
    from tfdbg_cli.runtimes.onnx.feeds.seeded import complete_feed

    if others and not (arguments.feed or arguments.shape):
        return others[0].feed
    host = hosts[0]
    try:
        given = read_feeds(arguments.feed, host.engine.inputs, notices)
    except BadInput as error:
        host = hosts[-1]
        try:
            given = read_feeds(arguments.feed, host.engine.inputs, notices)
        except BadInput:
            raise error from None
    return complete_feed(host.engine.model, given, arguments.shape, notices, lambda: host)
