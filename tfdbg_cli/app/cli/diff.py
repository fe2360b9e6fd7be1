"""`tfdbg diff A B`: one screen that names the node where two runs diverge."""

import json
import sys
from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TextIO

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.analysis.findings import Finding, Verdict
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.cli.progress import progress_on_stderr
from tfdbg_cli.app.diff import sides
from tfdbg_cli.app.diff.comparison import compare_sides, lines_of, subject_of
from tfdbg_cli.app.diff.light import LightComparison, compare_lightly
from tfdbg_cli.app.diff.sides import SavedOutputs, SideRuns
from tfdbg_cli.app.input_sets import compare_each
from tfdbg_cli.app.plugins import format_of_file, variants
from tfdbg_cli.app.sharing import Sharing
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.core.errors import BadArguments, BadInput, writing
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.handlers.render.layout import wrapped
from tfdbg_cli.runtimes.adapter import optimization_allowed
from tfdbg_cli.runtimes.feed_sets import FeedSet, NamedFeed
from tfdbg_cli.runtimes.models import OPTIMIZED, RunnableModel, Variant
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.ui.plain import is_terminal, print_lines, screen_of


def run(arguments: Namespace) -> int:
    tolerance = Tolerance(arguments.rtol, arguments.atol)
    if arguments.save_nodes and arguments.save_nodes.suffix.lower() != ".json":
        raise BadArguments(f"--save-nodes writes JSON, so give a name that ends in .json, not {arguments.save_nodes}.")
    with own_stdout(arguments.json) as stream, ExitStack() as cleanup:
        sharing = Sharing("diff", arguments, stream)
        comparison: Comparison | LightComparison
        if not arguments.compiled:
            comparison = _compare_targets(arguments, tolerance, cleanup)
        elif found := _compare_compiled(arguments, tolerance, stream, sharing):
            comparison = found
        else:
            return 2
        if arguments.save_nodes:
            _save_nodes(comparison, arguments.save_nodes)
        status = {Verdict.SAME: 0, Verdict.UNCHECKED: 2}.get(comparison.verdict, 1)
        if arguments.commands or (arguments.ui != "auto" and not arguments.json):
            if not isinstance(comparison, Comparison):
                raise BadArguments("A light recording has no ops to look at. Leave out --ui and -x.")
            from tfdbg_cli.app.diff.prompt import open_comparison
            from tfdbg_cli.app.session import Options

            _share(comparison, sharing)
            options = Options(ui=arguments.ui, commands=arguments.commands, json=arguments.json, stream=stream)
            return status if open_comparison(comparison, options) else 2
        lines = [RichLine(dumps(comparison.to_json()))] if arguments.json else lines_of(comparison, screen_of(stream))
        print_lines(lines, stream)
        has_person = not arguments.json and is_terminal(sys.stdin) and is_terminal(stream)
        if status == 1 and isinstance(comparison, Comparison) and has_person:
            print("To look closer, or to step from there, add --ui curses.", file=stream)
        _share(comparison, sharing)
        return status


def _share(comparison: Comparison | LightComparison, sharing: Sharing) -> None:
    if sharing.is_wanted:
        sharing.share(comparison.to_json(), subject_of(comparison))


def _save_nodes(comparison: Comparison | LightComparison, path: Path) -> None:
    nodes = comparison.guilty_nodes() if isinstance(comparison, Comparison) else []
    with writing(path):
        path.write_text(json.dumps(nodes, indent=1) + "\n")
    print_to_stderr(f"tfdbg: wrote {counted(len(nodes), 'node name')} to {path}.")


def _compare_compiled(
    arguments: Namespace, tolerance: Tolerance, stream: TextIO, sharing: Sharing
) -> Comparison | None:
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
    sharing.share(finding.to_json(), lines)
    return None


def _compare_targets(arguments: Namespace, tolerance: Tolerance, cleanup: ExitStack) -> Comparison | LightComparison:
    """Models run last, since their feed may come from the other side."""
    targets = [arguments.first, arguments.second or arguments.first]
    saved = {index: found for index, target in enumerate(targets) if (found := sides.saved_outputs(target))}
    kinds = [None if index in saved else sides.kind_of_side(target) for index, target in enumerate(targets)]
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
        elif kind is TargetKind.RECORDING:
            finished[index] = sides.read_recording(target)
    if not models:
        return _compare_finished(finished, saved, tolerance)
    feeds: Sequence[NamedFeed]
    given = arguments.feed or [outputs.location for outputs in saved.values() if outputs.has_inputs]
    if saved and not given:
        raise BadInput("Give --feed the inputs that the saved outputs were made from.")
    if finished and not (given or arguments.shape):
        feeds = [NamedFeed("", other.feed, []) for other in finished.values()]
    else:
        with progress_on_stderr():
            feeds = sides.open_feeds_for(list(models.values()), given, arguments.shape)
    for outputs in saved.values():
        outputs.check_count(len(feeds))
    if arguments.true_float16:
        # A model that is given alone is compared with itself as the CPU runs it.
        rounded = list(models) if arguments.second or variant else [1]
        models |= {index: models[index].in_true_float16() for index in rounded}

    def compare_on(feed: NamedFeed) -> Comparison:
        runs = finished | {index: outputs.next_side() for index, outputs in saved.items()}
        for index, model in models.items():
            notices = () if index and against_optimized else feed.notices
            runs[index] = sides.run_model(targets[index], model, feed.values, notices)
        return compare_sides(runs[0], runs[1], tolerance)

    notes = feeds.notes if isinstance(feeds, FeedSet) else ()
    if len(feeds) > 1:
        if finished:
            raise BadInput(
                f"--feed gives a set of inputs, but {next(iter(finished.values())).description} cannot be run on it."
            )
        return compare_each(((feed.name, feed) for feed in feeds), len(feeds), compare_on, notes)
    with progress_on_stderr():
        comparison = compare_on(feeds[0])
    comparison.notes += notes
    return comparison


def _compare_finished(
    finished: dict[int, SideRuns], saved: dict[int, SavedOutputs], tolerance: Tolerance
) -> Comparison | LightComparison:
    """For two sides of which neither is a model."""
    count = len(saved[0].files) if len(saved) == 2 else 1
    for outputs in saved.values():
        outputs.check_count(count)
    if count > 1:
        both = ((saved[0].next_side(), saved[1].next_side()) for _ in range(count))
        named = ((pair[1].description, pair) for pair in both)
        return compare_each(named, count, lambda pair: compare_sides(*pair, tolerance))
    runs = finished | {index: outputs.next_side() for index, outputs in saved.items()}
    with progress_on_stderr():
        return compare_lightly(runs[0], runs[1], tolerance) or compare_sides(runs[0], runs[1], tolerance)


def _variant_of_b(arguments: Namespace, target: str, kind: TargetKind | None) -> Variant | None:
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
