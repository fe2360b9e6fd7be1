"""`tfdbg diff A B`: one screen that names the node where two runs diverge."""

import sys
from argparse import Namespace
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.diff import sides
from tfdbg_cli.app.diff.comparison import compare_sides, lines_of
from tfdbg_cli.app.diff.light import LightComparison, compare_lightly
from tfdbg_cli.app.diff.sides import SideRuns
from tfdbg_cli.app.plugins import format_of_file, variants
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.core.errors import BadArguments, BadInput
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.runtimes.adapter import optimization_allowed
from tfdbg_cli.runtimes.models import OPTIMIZED, RunnableModel, Variant
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.trace.values import Value
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of


def run(arguments: Namespace) -> int:
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    with own_stdout(arguments.json) as stream, ExitStack() as cleanup:
        comparison: Comparison | LightComparison
        if not arguments.compiled:
            first, second = _run_sides(arguments, cleanup)
            comparison = compare_lightly(first, second, tolerance) or compare_sides(first, second, tolerance)
        elif found := _compare_compiled(arguments, tolerance, stream):
            comparison = found
        else:
            return 2
        status = {Verdict.SAME: 0, Verdict.UNCHECKED: 2}.get(comparison.verdict, 1)
        if arguments.commands or (arguments.ui != "auto" and not arguments.json):
            if not isinstance(comparison, Comparison):
                raise BadArguments("A light recording has no ops to look at. Leave out --ui and -x.")
            from tfdbg_cli.app.diff.prompt import open_comparison
            from tfdbg_cli.app.session import Options

            options = Options(ui=arguments.ui, commands=arguments.commands, json=arguments.json, stream=stream)
            return status if open_comparison(comparison, options) else 2
        if arguments.json:
            print_lines([RichLine(dumps(comparison.to_json()))], stream)
            return status
        print_lines(lines_of(comparison, screen_of(stream)), stream)
        if status == 1 and isinstance(comparison, Comparison) and is_terminal(sys.stdin) and is_terminal(stream):
            print("To look closer, or to step from there, add --ui curses.", file=stream)
        return status


def _compare_compiled(arguments: Namespace, tolerance: Tolerance, stream: TextIO) -> Comparison | None:
    """If nothing could be compared, prints why and returns None."""
    from tfdbg_cli.app.diff.compiled import compare_script

    if arguments.second or sides.kind_of_side(arguments.first) is not TargetKind.SCRIPT:
        raise BadArguments('--compiled takes one script. Put its arguments with it, as in "train.py --steps 3".')
    given = [variant for variant in variants() if variant.flag_help and getattr(arguments, variant.name)]
    if given or arguments.feed or arguments.shape or arguments.no_optimize or arguments.true_float16:
        raise BadArguments("--compiled runs the script as it is, so it takes no flag that feeds or changes a model.")
    comparer = compare_script(arguments.first, tolerance)
    if found := comparer.conclusion():
        return found
    notes = comparer.why_unchecked(arguments.first)
    finding = Finding(Verdict.UNCHECKED, notes=notes, unseen=comparer.unseen)
    lines = [line for note in notes for line in wrapped(f"Unchecked: {note}", screen_of(stream))]
    print_lines([RichLine(dumps(finding.to_json()))] if arguments.json else lines, stream)
    return None


def _run_sides(arguments: Namespace, cleanup: ExitStack) -> tuple[SideRuns, SideRuns]:
    """Models run last, since their feed may come from the other side."""
    targets = [arguments.first, arguments.second or arguments.first]
    kinds = [sides.kind_of_side(target) for target in targets]
    variant = _variant_of_b(arguments, targets[1], kinds[1])
    if TargetKind.MODEL not in kinds and (arguments.feed or arguments.shape):
        raise BadInput("--feed and --shape are for a model; scripts and recordings have their own inputs.")
    if TargetKind.MODEL not in kinds and arguments.true_float16:
        raise BadInput("--true-float16 is for a model file, and neither side is one.")
    against_optimized = variant is not None and variant.name == OPTIMIZED
    optimize = not (against_optimized or arguments.no_optimize) and optimization_allowed()
    finished: dict[int, SideRuns] = {}
    models: dict[int, RunnableModel] = {}
    for index, (target, kind) in enumerate(zip(targets, kinds, strict=True)):
        if kind is TargetKind.MODEL:
            load = variant.load if variant and index == 1 else format_of_file(target).load
            models[index] = load(Path(target), optimize)
        elif kind is TargetKind.SCRIPT:
            finished[index] = sides.record_script(target, cleanup, optimize)
        else:
            finished[index] = sides.read_recording(target)
    notices: list[str] = []
    feed = _feed(arguments, list(models.values()), list(finished.values()), notices) if models else {}
    if arguments.true_float16:
        # A model that is given alone is compared with itself as the CPU runs it.
        rounded = list(models) if arguments.second or variant else [1]
        models |= {index: models[index].in_true_float16() for index in rounded}
    for index, model in models.items():
        finished[index] = sides.run_model(targets[index], model, feed, () if index and against_optimized else notices)
    return finished[0], finished[1]


def _variant_of_b(arguments: Namespace, target: str, kind: TargetKind) -> Variant | None:
    """The one that a flag names, or the optimised graph for a model that is given alone."""
    known = variants()
    flags = [variant for variant in known if variant.flag_help]
    chosen = [variant for variant in flags if getattr(arguments, variant.name)]
    model_format = format_of_file(target) if kind is TargetKind.MODEL else None
    if len(chosen) > 1:
        raise BadArguments(f"{_flags(chosen)} each say how to run B. Give one of them.")
    if chosen and (needed := chosen[0].format) is not model_format:
        alike = [variant for variant in flags if variant.format is needed]
        verb = "need" if len(alike) > 1 else "needs"
        raise BadArguments(f"{_flags(alike)} {verb} {needed.description} as B, or as the only side.")
    if chosen or arguments.second or arguments.true_float16:
        return next(iter(chosen), None)
    optimizers = {variant.format: variant for variant in known if variant.name == OPTIMIZED}
    if model_format is None or model_format not in optimizers:
        able = " or ".join(optimizable.description for optimizable in optimizers)
        raise BadArguments(f"Only {able} can be compared with itself. Give a second script or recording.")
    return optimizers[model_format]


def _flags(named: list[Variant]) -> str:
    return " and ".join(f"--{variant.name}" for variant in named)


def _feed(
    arguments: Namespace, models: list[RunnableModel], others: list[SideRuns], notices: list[str]
) -> dict[str, Value]:
    """From files, which may use either model's names; or else the other side's; or else made up."""
    if others and not (arguments.feed or arguments.shape):
        return others[0].feed
    model = models[0]
    try:
        given = model.read_feed(arguments.feed, notices)
    except BadInput as error:
        model = models[-1]
        try:
            given = model.read_feed(arguments.feed, notices)
        except BadInput:
            raise error from None
    return model.complete_feed(given, arguments.shape, notices)
