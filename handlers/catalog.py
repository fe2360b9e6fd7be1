"""Every built-in command, in the order that help lists them."""

from dataclasses import replace

from tfdbg_cli.handlers import shell_commands
from tfdbg_cli.handlers.explain import audit, diff, precision, repro, why
from tfdbg_cli.handlers.inspect import evaluate, hexdump, nodes, plot, tensor_list, tensor_print
from tfdbg_cli.handlers.profile import flat_list, profile
from tfdbg_cli.handlers.ranks import commands as ranks
from tfdbg_cli.handlers.report import command as report
from tfdbg_cli.handlers.run import resume
from tfdbg_cli.handlers.source import backtrace, source_list, source_print
from tfdbg_cli.handlers.step import breakpoints, inject, rescue, stepping
from tfdbg_cli.handlers.watch import health, history, runs, watches
from tfdbg_cli.shell.declare import Command

# A program cannot register a command under one of these names. This list never grows: a program may already have a
# command with the name of any other built-in one, which therefore gives way to it.
_RESERVED = (
    "run run_info detach exit list_tensors print_feed print_tensor plot hexdump eval node_info list_inputs "
    "list_outputs step next finish continue reverse_step invoke_stepper list_sorted_nodes break delete inject why diff "
    "precision repro list_source print_source backtrace pdb watch unwatch history runs save profile list_profile help "
    "config version prev forward mouse"
)


def all_commands() -> list[Command]:
    families = [
        (resume,),
        (tensor_list, tensor_print, plot, hexdump, evaluate, nodes),
        (stepping, breakpoints, inject, rescue),
        (why, audit, diff, precision, repro, report),
        (source_list, source_print, backtrace),
        (health, watches, history, runs, ranks),
        (profile, flat_list),
        (shell_commands,),
    ]
    commands = [command for family in families for module in family for command in module.COMMANDS]
    reserved = _RESERVED.split()
    return [replace(command, gives_way=command.name not in reserved) for command in commands]
