"""The lines of source around a place."""

import os
from collections.abc import Sequence
from textwrap import dedent

from tfdbg_cli.handlers.report.pieces import Source, short_line, short_name
from tfdbg_cli.handlers.source.source_text import highlighted
from tfdbg_cli.trace.source import Frame

_CONTEXT = 3


def source_at(frame: Frame, file_lines: Sequence[str], label: str = "") -> Source:
    """If the frame carries its own line and the file no longer agrees with it, only that line is shown."""
    file = frame.file.removeprefix(os.path.join(os.getcwd(), ""))  # its reader has the project somewhere else
    title = f"{short_name(file)}:{frame.line}" + (f" in {short_name(frame.function)}" if frame.function else "")
    own_line = file_lines[frame.line - 1] if 0 < frame.line <= len(file_lines) else None
    if own_line is not None and (not frame.code or frame.code.strip() in own_line):
        first = max(frame.line - _CONTEXT, 1)
        texts = [line.rstrip().expandtabs(4) for line in file_lines[first - 1 : frame.line + _CONTEXT]]
    else:
        first, texts = frame.line, [frame.code.strip()] if frame.code else []
    lines = highlighted(dedent("\n".join(texts)).split("\n")) if texts else []
    return Source(f"{title}: {label}" if label else title, list(map(short_line, lines)), first, frame.line)
