"""What opens when the program stops: a title, a menu, and the screen that suits the stop."""

from collections.abc import Callable
from dataclasses import replace

from tfdbg_cli.debugger import Debugger
from tfdbg_cli.debugger.stop_condition import Stop
from tfdbg_cli.handlers.explain.why import symptom, why
from tfdbg_cli.handlers.inspect.tensor_list import list_tensors
from tfdbg_cli.handlers.profile.profile import profile
from tfdbg_cli.handlers.render.layout import dim, spaced, wrapped
from tfdbg_cli.handlers.run.held_step import update_lines
from tfdbg_cli.handlers.run.intro import get_run_short_description
from tfdbg_cli.handlers.run.resume import run_info
from tfdbg_cli.handlers.step.stepper_screen import stepper_screen
from tfdbg_cli.handlers.watch.health import health
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import CommandLine, Output, Screen
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine, Span, Style
from tfdbg_cli.trace.run import Capability, RunKind
from tfdbg_cli.trace.run_names import run_name

_MENUS = {
    Stop.RUN_START: "run step run_info help exit",
    Stop.NODE: "step next finish continue reverse_step why list_tensors help exit",
    Stop.RUN_END: "why list_tensors invoke_stepper profile run_info run help exit",
    Stop.NO_PROGRAM: "why list_tensors runs profile run_info help exit",
}
_CAPTIONS = {"invoke_stepper": "step", "reverse_step": "back"}


def title(debugger: Debugger) -> RichLine:
    run = debugger.run
    short = get_run_short_description(run.number, run.fetches, run.feeds, run.is_callable_runner)
    description = f"{run_name(run)}: {run.label or short.partition(': ')[2]}"
    rank = "" if run.rank is None else f"rank {run.rank}"
    return spaced(Span("tfdbg", Style.BOLD), description, rank, run.runtime.name, _status(debugger), gap=" │ ")


def _status(debugger: Debugger) -> Span:
    run = debugger.run
    if not run.finished:
        # Go by the stop and not by the executions: eager code may run a few ops before a run is known to have begun.
        if debugger.stop is Stop.RUN_START:
            return dim("run-start")
        position = debugger.execution.position + 1 if debugger.execution else len(run.executions)
        return dim(f"node {position:,}")
    if run is debugger.skipped_run:
        return Span("skipped", Style.WARNING)
    if finding := debugger.fault():
        return Span(f"✗ {symptom(finding)}", Style.ERROR)
    return Span("✓ run-end", Style.GOOD)


def opening(debugger: Debugger, screen: Screen, body: Callable[[Debugger, Screen], Output] | None = None) -> Output:
    """The page for the current stop: its reason, then `body` or else the screen that suits it, with the stop's menu."""
    output = (body or _default_body)(debugger, screen)
    heading = [*wrapped(debugger.reason or "", screen, style=Style.HIGHLIGHT), *update_lines(debugger, screen)]
    subject = output.subject and (heading, output.subject)
    return replace(output, lines=chain_lines(heading, output.lines), menu=_menu(debugger), subject=subject)


def _default_body(debugger: Debugger, screen: Screen) -> Output:
    if debugger.stop is Stop.RUN_START:
        return run_info.function(debugger, screen)
    if debugger.stop is Stop.NODE:
        return stepper_screen(debugger, screen)
    if debugger.fault():
        return why.function(debugger, screen)
    if debugger.run.light and debugger.run.kind is not RunKind.INFERENCE and not debugger.run.executions:
        return health.function(debugger, screen, CommandLine("health"))  # a healthy light step has no tensors to list
    if debugger.stop_condition.profile and debugger.run.profile:
        return profile.function(debugger, screen, CommandLine("profile"))
    search = debugger.stop_condition.search
    return list_tensors.function(debugger, screen, tensor_filter=search.name if search and search.passed else None)


def _menu(debugger: Debugger) -> Menu:
    run = debugger.run
    capabilities = run.runtime.capabilities
    items = [MenuItem(_CAPTIONS.get(name, name), name) for name in _MENUS[debugger.stop].split()]
    if items[0].content == "why" and run.kind is not RunKind.INFERENCE:
        items.insert(1, MenuItem("health", "health"))
    if debugger.comparison and debugger.stop is not Stop.NODE:
        items.insert(0, MenuItem("diff", "diff"))
    for item in items:
        if item.content == "reverse_step":
            item.enabled = Capability.REVERSE in capabilities
        elif item.content == "profile" and run.profile is None:
            item.content = "run -p"
            item.enabled = debugger.live_run is not None and Capability.PROFILE in capabilities
    return Menu(items)
