"""Opens the prompt on a comparison, or on a run that is already over."""

from contextlib import suppress

from tfdbg_cli.analysis.diff.comparison import Comparison
from tfdbg_cli.app.diff.sides import live_model
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import StopCondition
from tfdbg_cli.handlers.explain.diff import diff
from tfdbg_cli.trace.run import Run


def open_comparison(comparison: Comparison, options: Options) -> bool:
    """Open the prompt on the run of the side that is blamed. Returns false if a command failed."""
    side = comparison.side_of(comparison.origin) if comparison.origin else comparison.subject
    return open_run(side.run, options, comparison)


def open_run(run: Run, options: Options, comparison: Comparison | None = None) -> bool:
    """A model is run again under the debugger, so that the stepper can go into it. False if a command failed."""
    model = live_model(run)
    debugger = Debugger(StopCondition()) if model else Debugger.of_runs([run], run)
    session = Session(options, debugger, same_feed=True)
    if comparison:
        debugger.comparison, session.first_page = comparison, diff.function
    try:
        with suppress(SystemExit):
            if model is None:
                session.interact()
            else:
                session.debug_model(model)
    finally:
        session.close()
    return not session.frontend.failed
