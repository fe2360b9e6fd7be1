"""Adds `--tfdbg` to pytest. Every pytest run loads this, so without the flag it imports and hooks nothing."""

from typing import Any


def pytest_addoption(parser: Any) -> None:
    group = parser.getgroup("tfdbg")
    group.addoption("--tfdbg", action="store_true", help="open tfdbg on a NaN, an Inf, a failed op or a divergence")
    group.addoption(
        "--tfdbg-command", metavar="COMMAND", action="append", help="run this when tfdbg opens; may be repeated"
    )


def pytest_configure(config: Any) -> None:
    if not config.getoption("tfdbg"):
        return
    import pytest

    from tfdbg_cli.app.pytest.session import Watch

    if getattr(config.option, "numprocesses", None):
        raise pytest.UsageError("--tfdbg needs the terminal, which workers do not have. Add -n 0.")
    watch = Watch(config.pluginmanager, config.getoption("tfdbg_command"))

    class Hooks:
        @pytest.hookimpl(wrapper=True)
        def pytest_runtest_call(self) -> Any:
            try:
                with watch.watching():
                    return (yield)
            finally:
                if watch.exited:
                    pytest.exit("Left tfdbg with exit.")

    config.pluginmanager.register(Hooks(), "tfdbg-watch")
