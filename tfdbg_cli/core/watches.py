"""Reads DebugTensorWatches from a text file, and summarizes them as a cache key."""

from collections.abc import Iterable
from pathlib import Path

from google.protobuf import text_format

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions, DebugTensorWatch

_LARGEST_FILE_BYTES = 8 << 20
_EXAMPLE = 'debug_tensor_watch_opts { node_name: "dense" debug_ops: "DebugIdentity" debug_urls: "file:///runs" }'


def summarize_debug_tensor_watches(watches: Iterable[DebugTensorWatch]) -> str:
    """One string that differs whenever the watches do: `(TOL)dense:0|DebugIdentity,@file:///runs,;`."""
    return "".join(
        f"{'(TOL)' if watch.tolerate_debug_op_creation_failures else ''}{watch.node_name}:{watch.output_slot}|"
        f"{''.join(f'{op},' for op in watch.debug_ops)}@{''.join(f'{url},' for url in watch.debug_urls)};"
        for watch in watches
    )


def read_watches(path: str | Path) -> DebugOptions:
    """Read DebugOptions in protobuf's text format."""
    try:
        with open(path, encoding="utf-8-sig") as file:
            text = file.read(_LARGEST_FILE_BYTES + 1)
    except OSError as error:
        raise BadInput(f"Cannot read the watches in {path}: {error.strerror}.") from None
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Write watches as in: {_EXAMPLE}") from None
    if len(text) > _LARGEST_FILE_BYTES:
        raise BadInput(f'{path} is over the limit of 8 MiB for watches. node_name: "*" watches every node.')
    try:
        options = text_format.Parse(text, DebugOptions())
    except (text_format.ParseError, ValueError) as error:
        raise BadInput(f"{path} does not hold watches: {str(error)[:300]}\nWrite them as in: {_EXAMPLE}") from None
    if not options.debug_tensor_watch_opts:
        raise BadInput(f"{path} holds no watch. Write them as in: {_EXAMPLE}")
    return options
