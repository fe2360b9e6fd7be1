"""The command line. It imports little until it knows what was asked, so that --help is quick."""

import argparse
import os
import re
import shlex
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from difflib import get_close_matches
from importlib import import_module
from pathlib import Path

from tfdbg_cli.app.launcher.forks import ChildEnded
from tfdbg_cli.app.script_files import is_script
from tfdbg_cli.core.collector import collector_paused
from tfdbg_cli.core.errors import BadInput, TfdbgError
from tfdbg_cli.core.streams import print_to_stderr

_SUBCOMMANDS = {
    "check": "find the fault, explain it and exit; status 1 if there is one",
    "audit": "prove the mistakes that spoil training with no NaN; status 1 if there is one",
    "record": "run with no prompt, and keep a recording to debug later",
    "diff": "find where two programs part; status 1 if they do",
    "precision": "write the smallest float16 or int8 model within an error; status 1 if there is none",
    "attach": "open the prompt on a job that is running; with no argument, list the jobs",
    "mcp": "serve coding agents over standard input and output",
}
_RUN_NO_PROGRAM = ("attach", "mcp")
_STOP_HELP = "at the first run; only at a fault; or also at a spike in the loss or gradient norm (implies --light)"
_FEED_HELP = "a file (.npy, .npz, .safetensors, .json, .pb), or a folder or glob of them"
_EPILOG = """\
TARGET is a model (.onnx), a script (.py) with its arguments, or a recording.
With none, a demo opens.

other forms, each with its own --help:
""" + "".join(f"  tfdbg {name:<10}{purpose}\n" for name, purpose in _SUBCOMMANDS.items())


def main(argv: Sequence[str] | None = None) -> int:
    """Without `argv`, the process is taken to exist for this command alone, and may be ended by it."""
    return _main(list(sys.argv[1:] if argv is None else argv), owns_process=argv is None)


def run_as_worker(flags: Sequence[str], worker: object) -> int:
    """Run a command on the function of a `multiprocessing` process, in the place of a script."""
    return _main([*flags, "-m", "__main__"], owns_process=True, worker=worker)


def _main(words: list[str], owns_process: bool, worker: object = None) -> int:
    name = words.pop(0) if words and words[0] in _SUBCOMMANDS else "debug"
    parser = parser_for(name)
    try:
        if "--feed" in words:
            from tfdbg_cli.app.cli.expanded_globs import with_globs_joined

            words = with_globs_joined(words)
        has_target = name not in ("diff", "precision", *_RUN_NO_PROGRAM)
        arguments = _parse_with_target(parser, name, words) if has_target else parser.parse_intermixed_args(words)
        with collector_paused():
            from tfdbg_cli.app.launcher import ending, interrupts

            command = import_module(f"tfdbg_cli.app.cli.{name}")
        handling_signals = nullcontext() if name in _RUN_NO_PROGRAM else interrupts.command_running()
        with ending.owning_process() if owns_process else nullcontext(), handling_signals:
            with (
                ending.if_cut_off(_ended_before_comparison) if name == "diff" else nullcontext(),
                _joining_job(name, arguments, worker) if owns_process else nullcontext(),
            ):
                status: int = command.run(arguments)
            ending.leave_if_abandoned(status)
    except ChildEnded as child:
        return child.status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _report(error)
        return 2
    return status


def _joining_job(name: str, arguments: argparse.Namespace, worker: object) -> AbstractContextManager[object]:
    """A script may be one rank of many, or may start them."""
    if not hasattr(arguments, "flags"):
        return nullcontext()
    from tfdbg_cli.app.ranks.job import joined

    arguments.form, arguments.worker = name, worker
    return joined()


def _ended_before_comparison(status: int) -> int:
    print_to_stderr(f"tfdbg: nothing was compared, because a script ended the process with os._exit({status}).")
    return 2


def _report(error: Exception) -> None:
    import traceback

    from tfdbg_cli.shell.text import escape_controls

    expected = isinstance(error, TfdbgError | OSError)
    text = f"tfdbg: {error}" if expected else "".join(traceback.format_exception(error))
    print_to_stderr("\n".join(map(escape_controls, text.rstrip().split("\n"))))


def _parse_with_target(parser: argparse.ArgumentParser, name: str, words: list[str]) -> argparse.Namespace:
    """The words after a script are its own, untouched. The words after a model or a recording are tfdbg's flags."""
    position = _position_of_target(parser, words)
    if position is None:
        arguments = parser.parse_args(words)
        if name != "debug" and not getattr(arguments, "explain", None):
            parser.error("give a TARGET: a model, a script or a recording")
        return arguments
    before, target, after = words[:position], words[position], words[position + 1 :]
    if target == "accelerate" and after[:1] == ["launch"] and not os.path.exists(target):
        before, target = [*before, "-m"], "accelerate.commands.accelerate_cli"
    if "-m" in before or is_script(target):
        _reject_late_output(name, before, target, after)
        arguments = parser.parse_args([*before, target])
        arguments.arguments, arguments.flags = after, before
        return arguments
    _reject_other_command(name, before, target, after)
    arguments = parser.parse_args([*before, *after, target])
    if arguments.arguments:
        parser.error(f"one TARGET at a time, and {arguments.target} is a second")
    return arguments


def _position_of_target(parser: argparse.ArgumentParser, words: list[str]) -> int | None:
    """The first word that is neither a flag nor a flag's value."""
    takes_value = {flag for action in parser._actions if action.nargs != 0 for flag in action.option_strings}
    remaining = iter(enumerate(words))
    for position, word in remaining:
        if word in takes_value:
            next(remaining, None)
        elif not word.startswith("-") or words[position - 1 : position] == ["--"]:
            return position
    return None


def _reject_late_output(name: str, before: list[str], script: str, after: list[str]) -> None:
    if name == "record" and not any(word.startswith(("-o", "--output")) for word in before):
        for flag in {"-o", "--output"} & {word.partition("=")[0] for word in after}:
            raise BadInput(
                f"{flag} comes after {script}, so it would go to the script. "
                f"Put tfdbg's flags first: tfdbg record {flag} DIR {script}"
            )


def _reject_other_command(name: str, before: list[str], target: str, after: list[str]) -> None:
    """Catch a word in the target's place that is a misspelt or misplaced form of tfdbg, or a program such as python."""
    form = [] if name == "debug" else [name]
    if re.fullmatch(r"python[\d.]*(\.exe)?", os.path.basename(target)) and not os.path.isdir(target):
        script = [word for word in after[:1] if word != "-u"] + after[1:] or ["SCRIPT.py"]
        meant = shlex.join(["tfdbg", *form, *before, *script])
        raise BadInput(f'tfdbg runs the script itself, so leave out "{target}": {meant}')
    if os.path.exists(target):
        return
    if target == "torchrun":
        meant = shlex.join(["torchrun", "--no-python", "...", "tfdbg", *form, *before, "SCRIPT.py"])
        raise BadInput(f"torchrun must start tfdbg, not the other way round: {meant}")
    if not form and target in _SUBCOMMANDS:
        raise BadInput(f'"{target}" must come first: {shlex.join(["tfdbg", target, *before, *after])}')
    if not form and target.isalpha() and (close := get_close_matches(target.lower(), _SUBCOMMANDS, 1)):
        raise BadInput(f'"{target}" is neither a file nor a command. Did you mean: tfdbg {close[0]}')


def parser_for(name: str) -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="tfdbg" if name == "debug" else f"tfdbg {name}",
        description=_SUBCOMMANDS.get(name, "A terminal debugger for ONNX Runtime, PyTorch, JAX, TensorFlow and TVM."),
        epilog=_EPILOG if name == "debug" else None,
        formatter_class=argparse.RawDescriptionHelpFormatter,
        allow_abbrev=False,
    )
    add_options(parser, name)
    return parser


def add_options(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    if name == "mcp":
        return
    if name == "attach":
        add("job", metavar="PID|DIR", nargs="?", help="the job's process, its recording, or the folder that it runs in")
        add("--rank", metavar="R", type=int, help="the rank to start on")
    elif name == "precision":
        _add_precision_options(parser)
    else:
        _add_program_options(parser, name)
    if name != "record":
        add("--json", action="store_true", help="print JSON only, one object a line")
    if name in ("debug", "diff", "attach"):
        add("--ui", choices=["auto", "curses", "readline", "batch"], default="auto", help="the front end")
        add("-x", dest="commands", metavar="COMMAND", action="append", help="run a command; may be repeated")


def _add_precision_options(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("dtype", choices=["float16", "int8"], help="the dtype to convert to")
    add("target", metavar="MODEL", help="a float32 ONNX model")
    add("--feed", metavar="[NAME=]PATH", action="append", required=True, help=f"real inputs: {_FEED_HELP}")
    add("--max-error", metavar="E", required=True, help="the most error on any input, such as 0.01 or 1%%")
    add("-o", "--output", metavar="OUT", required=True, help="the file to write")
    add("--keep", metavar="NODE|FILE", action="append", default=[], help="keep in float32: a node, or a JSON list")
    add("--error", metavar="FILE.py:NAME", help="your own error: NAME(expected, actual), each a dict of results")


def _add_program_options(parser: argparse.ArgumentParser, name: str) -> None:
    add = parser.add_argument
    if name == "diff":
        from tfdbg_cli.app.plugins import variants

        add("first", metavar="A", help="a model, a checkpoint, saved outputs, a recording, or a quoted script line")
        add("second", metavar="B", nargs="?", help="the same; leave it out to compare model A with its optimised graph")
        add("--rtol", type=float, help="relative tolerance; the default depends on the dtype")
        add("--atol", type=float, help="absolute tolerance")
        add("--compiled", action="store_true", help="compare a script's compiled code with the same code run eagerly")
        add("--save-nodes", metavar="FILE", type=Path, help="write the guilty nodes of the float model as a JSON list")
        for variant in variants():
            if variant.flag_help:
                add(f"--{variant.name}", dest=variant.name, action="store_true", help=variant.flag_help)
    else:
        add("target", metavar="TARGET", nargs="?", help="a model, a script or a recording")
        add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="a script's own arguments")
        add("-m", dest="module", action="store_true", help="TARGET is a module, as for python -m")
    if name == "audit":
        add("--steps", metavar="N", type=_step_count, help="stop the script after this many training steps")
        add("--ignore", metavar="RULE|FILE:LINE", action="append", default=[], help="what is meant; may be repeated")
        add("--explain", metavar="RULE", help="show a rule's entry in the manual, and exit")
        parser.set_defaults(light=False)
    elif name != "diff":
        add("--light", action="store_true", help="run at full speed, and replay only the step that goes wrong")
        add("--strict", action="store_true", help="also catch a NaN that a later op swallows")
        add("--ignore", metavar="PATTERN", action="append", default=[], help="a known origin: node, op or FILE:LINE")
    add("--feed", metavar="[NAME=]PATH", action="append", default=[], help=_FEED_HELP)
    add("--shape", metavar="NAME=1x128", action="append", default=[], help="the shape of a made-up input")
    add("--no-optimize", action="store_true", help="turn the runtime's fused kernels off")
    if name in ("check", "diff"):
        add("--true-float16", action="store_true", help="round an ONNX model after each node, as a float16 device does")
    if name in ("debug", "check", "record"):
        add("--no-attach", action="store_true", help="make no socket for tfdbg attach")
    if name in ("debug", "record"):
        add("--watches", metavar="FILE", type=Path, help="DebugOptions in protobuf's text format")
        add("--budget", metavar="SIZE", type=_byte_count, help="bytes of values to keep, such as 500M")
    if name == "debug":
        add("--stop", choices=["start", "fault", "spike"], default="start", help=_STOP_HELP)
        add("--wait", metavar="TIME", help="with no terminal, hold a stop this long for tfdbg attach, such as 2h")
        add("--version", action=_Version, nargs=0, help="print the version and exit")
        add("--print-completion", action=_Completion, choices=["bash", "zsh"], help="print a completion script")
    if name == "record":
        add("-o", "--output", metavar="DIR", required=True, help="a new folder, or an fsspec URL")
        add("--keep", metavar="RUNS", type=int, help="how many recent runs to keep")
        add("--no-values", action="store_true", help="keep statistics only")
        add("--no-source", action="store_true", help="keep no file names or source lines")
        add("--profile", action="store_true", help="profile each run too")
    if name in ("check", "diff", "audit"):
        add("--report", metavar="FILE", type=Path, help="write the finding as one HTML page")
        add("--no-values", action="store_true", help="leave tensors' values out of the report")
        add("--no-source", action="store_true", help="leave file names and source lines out of the report")


def _step_count(text: str) -> int:
    if not (text.isdecimal() and int(text)):
        raise argparse.ArgumentTypeError(f'"{text}" is not a whole number above 0')
    return int(text)


def _byte_count(text: str) -> int:
    size = re.fullmatch(r"(\d{1,15}(?:\.\d+)?)\s*([KMGT]?)(?:i?B)?", text.strip(), re.IGNORECASE)
    if size is None:
        raise argparse.ArgumentTypeError(f'"{text}" is not a size such as 4096, 500M or 2GiB')
    return int(float(size[1]) * 1024 ** " KMGT".index(size[2].upper() or " "))


class _Version(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, *_: object, **__: object) -> None:
        from importlib.metadata import version

        print("tfdbg", version("tfdbg-cli"))
        parser.exit()


class _Completion(argparse.Action):
    def __call__(self, parser: argparse.ArgumentParser, _: object, shell: object, *__: object, **___: object) -> None:  # type: ignore[override]
        import shtab

        whole = argparse.ArgumentParser(prog="tfdbg")
        subparsers = whole.add_subparsers()
        forms = {name: subparsers.add_parser(name, help=purpose) for name, purpose in _SUBCOMMANDS.items()}
        for name, form in (*forms.items(), ("debug", whole)):
            add_options(form, name)
            for action in form._actions:
                if action.dest in ("target", "arguments", "first", "second", "feed", "watches", "output", "report"):
                    action.complete = shtab.FILE  # type: ignore[attr-defined]
        print(shtab.complete(whole, shell=str(shell)))
        parser.exit()
