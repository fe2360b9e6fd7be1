"""Every built-in command, in the order that help lists them."""

from tfdbg_cli.handlers import (
    breakpoints,
    diff,
    evaluate,
    hexdump,
    history,
    inject,
    nodes,
    plot,
    precision,
    profile,
    repro,
    run,
    runs,
    shell_commands,
    source,
    step,
    tensor_list,
    tensor_print,
    watch,
    why,
)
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
