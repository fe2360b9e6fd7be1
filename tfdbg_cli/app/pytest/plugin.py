"""Adds `--tfdbg` to pytest. Every pytest run loads this, so without the flag it imports and hooks nothing."""

from __future__ import annotations

from collections.abc import Generator
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pytest import Config, Parser, TerminalReporter


def pytest_addoption(parser: Parser) -> None:
    group = parser.getgroup("tfdbg")
    group.addoption("--tfdbg", action="store_true", help="open tfdbg on a NaN, an Inf, a failed op or a divergence")
    group.addoption(
        "--tfdbg-command", metavar="COMMAND", action="append", help="run this when tfdbg opens; may be repeated"
    )


def pytest_configure(config: Config) -> None:
    if not config.getoption("tfdbg"):
        return
    import pytest

    from tfdbg_cli.app.pytest.session import PytestDebugger

    if getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("--tfdbg needs the terminal, which workers do not have. Add -n 0.")
    debugger = PytestDebugger(config.pluginmanager, config.getoption("tfdbg_command"))

    class Hooks:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self) -> Generator[None, object, object]:
            try:
                with debugger.watching():
                    return (yield)
            finally:
                if debugger.exited:
                    pytest.exit("Left tfdbg with exit.")

        def pytest_terminal_summary(self, terminalreporter: TerminalReporter) -> None:
            for line in debugger.summary():
                terminalreporter.write_line(f"tfdbg: {line}", yellow=True)

    config.pluginmanager.register(Hooks(), "tfdbg-watch")
