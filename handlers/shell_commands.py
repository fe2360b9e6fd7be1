"""Commands about the shell itself."""

import platform
from contextlib import suppress
from typing import Annotated, Literal

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.explain.audit import rule_page
from tfdbg_cli.shell import manual
from tfdbg_cli.shell.declare import ArgumentKind, command
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.kinds import COMMAND_NAME, as_typed
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.settings import DEFAULTS, spell
from tfdbg_cli.shell.text import RichLine, Span, Style

SettingName = Annotated[str, ArgumentKind("NAME", as_typed, lambda debugger: DEFAULTS)]

_REPORTED_PACKAGES = (
    "numpy",
    "onnx",
    "onnxruntime",
    "onnxruntime-gpu",
    "torch",
    "jax",
    "tensorflow",
    "tensorflow-cpu",
    "apache-tvm",
)


@command(aliases=["h"], family="Shell", needs_pause=False)
def help_(
    debugger: Debugger, shell: Shell, screen: Screen, command: Annotated[str | None, COMMAND_NAME] = None
) -> Output:
    """List the commands, or explain one. `help RULE` explains a rule of `audit`."""
    if command is not None:
        if command not in shell.registry.by_name and (page := rule_page(command, screen)):
            return page
        found = shell.registry.find(command)
        return Output(manual.page(found, screen.width), {"name": found.name, "usage": manual.usage(found)})
    commands = shell.registry.commands
    data = [{"name": listed.name, "aliases": listed.aliases, "summary": listed.summary} for listed in commands]
    return Output(manual.overview(commands, screen), data)


@command(aliases=["cfg"], family="Shell", needs_pause=False)
def config(
    debugger: Debugger,
    shell: Shell,
    action: Literal["show", "set"] = "show",
    name: SettingName | None = None,
    value: str | None = None,
) -> Output:
    """Show the settings, or change one and save it.

    `graph_recursion_depth` is how deep `list_inputs -r` and `list_outputs -r` go. `mouse_mode` is whether the full
    screen takes the mouse.
    """
    settings = shell.settings
    problems = list(settings.problems)
    if action == "set":
        if name is None or value is None:
            raise BadArguments("config set needs a name and a value, as in: config set mouse_mode false")
        settings.set(name, value)
        try:
            settings.save(name)
        except (OSError, UnicodeError) as error:
            problems.append(f"The change lasts for this session only, as it cannot be saved: {error}")
    lines = [RichLine(Span("Settings", Style.TITLE), Span(f"  {settings.path}", Style.DIM))]
    lines += [RichLine(f"  {key} = ", Span(spell(setting), Style.NUMBER)) for key, setting in settings.values.items()]
    lines += [RichLine(Span(problem, Style.WARNING)) for problem in problems]
    return Output(lines, dict(settings.values))


@command(aliases=["ver"], family="Shell", needs_pause=False)
def version(debugger: Debugger) -> Output:
    """Show the versions of tfdbg, Python and the installed runtimes."""
    from importlib import metadata  # slow to load, and needed nowhere else at start-up

    versions = {"tfdbg": metadata.version("tfdbg-cli"), "python": platform.python_version()}
    for package in _REPORTED_PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            versions[package] = metadata.version(package)
    return Output([RichLine(f"{name:16}", Span(number, Style.NUMBER)) for name, number in versions.items()], versions)


@command(family="Shell", needs_pause=False)
def prev(debugger: Debugger, shell: Shell) -> Output:
    """Go back to the screen before this one."""
    return shell.pages.move(-1)


@command(family="Shell", needs_pause=False)
def forward(debugger: Debugger, shell: Shell) -> Output:
    """Go forward again after `prev`."""
    return shell.pages.move(1)


@command(aliases=["m"], family="Shell", needs_pause=False)
def mouse(debugger: Debugger, shell: Shell, state: Literal["on", "off"] | None = None) -> Output:
    """Turn the mouse on or off for this session. While it is off, the terminal selects text."""
    shell.settings.set("mouse_mode", state or spell(not shell.settings.mouse_mode))
    is_on = shell.settings.mouse_mode
    text = "The mouse is on: links can be clicked." if is_on else "The mouse is off: the terminal selects text."
    return Output([RichLine(text)], {"mouse_mode": is_on}, remark=True)


COMMANDS = [help_, config, version, prev, forward, mouse]
