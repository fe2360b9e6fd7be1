"""`tfdbg TARGET`: the prompt."""

from argparse import Namespace
from contextlib import suppress

from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.coverage import Coverage, names_of
from tfdbg_cli.app.launcher import ending
from tfdbg_cli.app.ranks.job import current_job
from tfdbg_cli.app.session import Options, Session
from tfdbg_cli.app.targets import ModelWithFeeds, TargetKind, open_model_target, run_target, target_kind
from tfdbg_cli.core.errors import BadInput, Unsupported
from tfdbg_cli.core.names import counted
from tfdbg_cli.core.watches import read_watches
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.diff import diff
from tfdbg_cli.handlers.explain.saved_diff import reopen_comparison
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.runtimes.models import OpenedModel
from tfdbg_cli.trace.control import Level


def run(arguments: Namespace) -> int:
    kind = target_kind(arguments)
    with own_stdout(arguments.json) as stream:
        options = Options(
            arguments.stop,
            arguments.ui,
            arguments.commands,
            read_watches(arguments.watches) if arguments.watches else None,
            arguments.strict,
            not arguments.no_optimize,
            arguments.ignore,
            arguments.budget,
            arguments.json,
            stream,
            light=arguments.light,
            attach=not arguments.no_attach,
            wait=arguments.wait,
            mode="debug",
        )
        opened = open_model_target(arguments) if kind is TargetKind.MODEL else None
        session = Session(
            options,
            _debugger_for_recording(arguments) if kind is TargetKind.RECORDING else None,
            isinstance(opened, OpenedModel),
        )
        if job := current_job():
            job.session, job.prompt_stream = session, stream if arguments.json else None

        def finish(status: int) -> int:
            if job:
                job.catch_up_with_commands(is_closing=True)
            session.close()
            return 2 if session.frontend.failed else 0 if session.debugger.exiting else status

        status = 0
        try:
            with suppress(SystemExit), ending.if_cut_off(finish):
                if kind is TargetKind.RECORDING:
                    _show_saved_comparison(session, arguments.target)
                    session.interact()
                elif isinstance(opened, OpenedModel):
                    session.debug_model(opened)
                elif opened:
                    status = _debug_set(session, opened)
                else:
                    status = _debug_script(session, arguments)
        except BaseException:
            session.close()
            raise
        return finish(status)


def _debugger_for_recording(arguments: Namespace) -> Debugger:
    recording = open_recording(arguments.target)
    return Debugger.of_runs(recording.runs, recording.first_shown, arguments.ignore)


def _show_saved_comparison(session: Session, location: str) -> None:
    debugger = session.debugger
    try:
        debugger.comparison = reopen_comparison(location, debugger.runs)
    except (BadInput, Unsupported) as error:
        debugger.run.notice(str(error))  # the runs themselves can still be read
    if debugger.comparison:
        session.first_page = diff.function


def _debug_set(session: Session, opened: ModelWithFeeds) -> int:
    """Each run gets the next input, as in a script that loops over them."""
    outcome = opened.call_on_each(
        session.attach().observer, lambda: session.debugger.stop_condition.level > Level.UNWATCHED
    )
    session.program_ended()
    if session.current_run is None:
        session.frontend.notify(f"The model ran on {counted(len(opened.feeds), 'input')}, and had no fault.")
    return outcome.status


def _debug_script(session: Session, arguments: Namespace) -> int:
    session.debugger.sees_whole_program = True
    coverage = Coverage()
    session.debugger.observers.append(coverage)
    with coverage.collecting():
        outcome = run_target(arguments, session.attach())
    session.program_ended()
    job = current_job()
    has_stopped = session.current_run is not None or bool(job and job.board.posts("turn"))
    if not (has_stopped or outcome.status or (job and job.is_launcher)):
        session.frontend.notify(_closing_words(arguments.stop, coverage))
    return outcome.status


def _closing_words(stop: str, coverage: Coverage) -> str:
    """For a program that ended without a stop."""
    unseen = coverage.unseen()
    if not coverage.runs:
        outcome, unseen = "made no run on a runtime that tfdbg knows", coverage.unseen(ran_to_end=False)
    elif any(missed.cut_short for missed in unseen):
        outcome = "is unchecked"
    else:
        outcome = "had no fault or spike" if stop == "spike" else "had no fault"
    return f"The program ended, and {outcome}." + (f" Not seen: {names_of(unseen)}." if unseen else "")
