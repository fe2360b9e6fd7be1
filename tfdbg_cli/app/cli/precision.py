"""`tfdbg precision DTYPE MODEL`: writes the smallest mixed-precision model that it can find within an error."""

from argparse import Namespace

from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.cli.progress import progress_on_stderr
from tfdbg_cli.app.precision.arguments import error_function
from tfdbg_cli.app.precision.conversion import FeedArguments, convert
from tfdbg_cli.app.targets import TargetKind, kind_of
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.handlers.explain.precision_outcome import outcome_lines
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.ui.plain import print_lines, screen_of


def run(arguments: Namespace) -> int:
    if kind_of(arguments.target) is not TargetKind.MODEL:
        raise BadArguments(f"tfdbg precision converts a model's file, and {arguments.target} is not one.")
    with own_stdout(arguments.json) as stream:
        error = error_function(arguments.error) if arguments.error else None
        feeds = FeedArguments(arguments.feed)
        with progress_on_stderr():
            outcome = convert(
                arguments.dtype, arguments.target, feeds, arguments.max_error, arguments.output, error, arguments.keep
            )
        lines = [RichLine(dumps(outcome.to_json()))] if arguments.json else outcome_lines(outcome, screen_of(stream))
        print_lines(lines, stream)
    return 0 if outcome.is_met else 1
