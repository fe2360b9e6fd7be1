"""The command line. It imports little until it knows what was asked, so that --help is quick."""

import argparse
import re
import sys
from collections.abc import Sequence
from importlib import import_module
from pathlib import Path

from tfdbg_cli.app.launcher.forks import ChildEnded
from tfdbg_cli.core.collector import collector_paused
from tfdbg_cli.core.errors import TfdbgError

_SUBCOMMANDS = {
    "check": "find the fault, explain it and exit; status 1 if there is one",
    "record": "run with no prompt, and keep a recording to debug later",
    "diff": "find where two programs part; status 1 if they do",
}
_EPILOG = """\
TARGET is a model (.onnx), a script (.py) with its arguments, or a recording.
With none, a demo opens.

other forms, each with its own --help:
""" + "".join(f"  tfdbg {name:<8}{purpose}\n" for name, purpose in _SUBCOMMANDS.items())


def main(argv: Sequence[str] | None = None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    name = words.pop(0) if words and words[0] in _SUBCOMMANDS else "debug"
    parser = parser_for(name)
    arguments = parser.parse_intermixed_args(words) if name == "diff" else _parse_with_target(parser, words)
    if name in ("check", "record") and arguments.target is None:
        parser.error("give a TARGET: a model, a script or a recording")
    try:
        with collector_paused():
            command = import_module(f"tfdbg_cli.app.cli.{name}")
        status: int = command.run(arguments)
    except ChildEnded as child:
        return child.status
    except KeyboardInterrupt:
        return 130
    except Exception as error:
        _report(error)
        return 2
    return status


def _report(error: Exception) -> None:
    import traceback

    from tfdbg_cli.shell.text import escape_controls

    expected = isinstance(error, TfdbgError | OSError)
    text = f"tfdbg: {error}" if expected else "".join(traceback.format_exception(error))
    print(*map(escape_controls, text.rstrip().split("\n")), sep="\n", file=sys.stderr)


def _parse_with_target(parser: argparse.ArgumentParser, words: list[str]) -> argparse.Namespace:
    """The words after a script are its own arguments. The words after a model or a recording are tfdbg's flags."""
    arguments = parser.parse_args(words)
    target = arguments.target
    if arguments.arguments and not (arguments.module or target.lower().endswith((".py", ".pyw"))):
        before = len(words) - len(arguments.arguments)
        arguments = parser.parse_args([*words[: before - 1], *words[before:], target])
        if arguments.arguments:
            parser.error(f"one TARGET at a time, and {arguments.target} is a second")
    return arguments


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
    if name == "diff":
        from tfdbg_cli.app.plugins import variants

        add("first", metavar="A", help="a model, a recording, or a script with its arguments in quotes")
        add("second", metavar="B", nargs="?", help="the same; with none, model A optimised against not")
        add("--rtol", type=float, help="relative tolerance; the default depends on the dtype")
        add("--atol", type=float, help="absolute tolerance")
        for variant in variants():
            if variant.flag_help:
                add(f"--{variant.name}", dest=variant.name, action="store_true", help=variant.flag_help)
    else:
        add("target", metavar="TARGET", nargs="?", help="a model, a script or a recording")
        add("arguments", metavar="ARGS", nargs=argparse.REMAINDER, help="a script's own arguments")
        add("-m", dest="module", action="store_true", help="TARGET is a module, as for python -m")
        add("--strict", action="store_true", help="also catch a NaN that a later op swallows")
        add("--ignore", metavar="PATTERN", action="append", default=[], help="a known origin: node, op or FILE:LINE")
    add("--feed", metavar="[NAME=]FILE", action="append", default=[], help=".npy, .npz, .safetensors, .json or .pb")
    add("--shape", metavar="NAME=1x128", action="append", default=[], help="the shape of a made-up input")
    add("--no-optimize", action="store_true", help="turn the runtime's fused kernels off")
    if name != "record":
        add("--json", action="store_true", help="print JSON only, one object a line")
    if name in ("debug", "diff"):
        add("--ui", choices=["auto", "curses", "readline", "batch"], default="auto", help="the front end")
        add("-x", dest="commands", metavar="COMMAND", action="append", help="run a command; may be repeated")
    if name in ("debug", "record"):
        add("--watches", metavar="FILE", type=Path, help="DebugOptions in protobuf's text format")
        add("--budget", metavar="SIZE", type=_byte_count, help="bytes of values to keep, such as 500M")
    if name == "debug":
        add("--stop", choices=["start", "fault"], default="start", help="at the first run, or only at a fault")
        add("--version", action=_Version, nargs=0, help="print the version and exit")
        add("--print-completion", action=_Completion, choices=["bash", "zsh"], help="print a completion script")
    if name == "record":
        add("-o", "--output", metavar="DIR", required=True, help="a new folder, or an fsspec URL")
        add("--keep", metavar="RUNS", type=int, help="how many recent runs to keep")
        add("--no-values", action="store_true", help="keep statistics only")
        add("--no-source", action="store_true", help="keep no file names or source lines")
        add("--profile", action="store_true", help="profile each run too")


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
                if action.dest in ("target", "arguments", "first", "second", "feed", "watches", "output"):
                    action.complete = shtab.FILE  # type: ignore[attr-defined]
        print(shtab.complete(whole, shell=str(shell)))
        parser.exit()
