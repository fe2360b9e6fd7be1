"""Every built-in command, in the order that help lists them."""

from tfdbg_cli.handlers import shell_commands
from tfdbg_cli.handlers.explain import diff, precision, repro, why
from tfdbg_cli.handlers.inspect import evaluate, hexdump, nodes, plot, tensor_list, tensor_print
from tfdbg_cli.handlers.profile import command as profile
from tfdbg_cli.handlers.run import resume as run
from tfdbg_cli.handlers.run import runs
from tfdbg_cli.handlers.source import commands as source
from tfdbg_cli.handlers.step import breakpoints, inject
from tfdbg_cli.handlers.step import stepping as step
from tfdbg_cli.handlers.watch import history
from tfdbg_cli.handlers.watch import watches as watch
from tfdbg_cli.shell.declare import Command


def all_commands() -> list[Command]:
    families = [
        (run,),
        (tensor_list, tensor_print, plot, hexdump, evaluate, nodes),
        (step, breakpoints, inject),
        (why, diff, precision, repro),
        (source, watch, history, runs, profile, shell_commands),
    ]
    return [command for family in families for module in family for command in module.COMMANDS]
