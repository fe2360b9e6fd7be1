"""Every built-in command, in the order that help lists them."""

from tfdbg_cli.handlers import shell_commands
from tfdbg_cli.handlers.explain import diff, precision, repro, why
from tfdbg_cli.handlers.inspect import evaluate, hexdump, nodes, plot, tensor_list, tensor_print
from tfdbg_cli.handlers.profile import flat_list, profile
from tfdbg_cli.handlers.run import resume
from tfdbg_cli.handlers.source import backtrace, source_list, source_print
from tfdbg_cli.handlers.step import breakpoints, inject, stepping
from tfdbg_cli.handlers.watch import history, runs, watches
from tfdbg_cli.shell.declare import Command


def all_commands() -> list[Command]:
    families = [
        (resume,),
        (tensor_list, tensor_print, plot, hexdump, evaluate, nodes),
        (stepping, breakpoints, inject),
        (why, diff, precision, repro),
        (source_list, source_print, backtrace),
        (watches, history, runs),
        (profile, flat_list),
        (shell_commands,),
    ]
    return [command for family in families for module in family for command in module.COMMANDS]
