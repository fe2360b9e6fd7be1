"""The text of the program's source files, and its highlighting."""

import linecache
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import Path

from tfdbg_cli.shell.text import RichLine, Span, Style
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import Frame

# A model or a recording can name any file as its source, however large, so there are limits.
_LARGEST_FILE = 10_000_000
_MOST_HIGHLIGHTED_LINES = 10_000
_TOKEN_STYLES = {
    "Token.Comment": Style.COMMENT,
    "Token.Literal.String.Doc": Style.COMMENT,
    "Token.Literal.String": Style.STRING,
    "Token.Literal.Number": Style.NUMBER,
    "Token.Keyword": Style.KEYWORD,
    "Token.Operator.Word": Style.KEYWORD,
    "Token.Name.Decorator": Style.KEYWORD,
    "Token.Name.Function": Style.BOLD,
    "Token.Name.Class": Style.BOLD,
}


def file_lines(run: Run, file: str) -> Sequence[str]:
    """A file's lines, from the recording, or else from disk or a notebook's cells. Empty if it cannot be found."""
    if file in run.sources:
        return run.sources[file]
    return linecache.getlines(file) if file in linecache.cache or _is_readable(file) else ()


def _is_readable(file: str) -> bool:
    try:
        return Path(file).is_file() and 0 < Path(file).stat().st_size <= _LARGEST_FILE
    except (OSError, ValueError):
        return False


def code_at(run: Run, frame: Frame) -> str:
    """A frame's line of code. Text stored in the frame wins, since the file may have changed since the export."""
    lines = () if frame.code else file_lines(run, frame.file)
    return (frame.code or (lines[frame.line - 1] if 0 < frame.line <= len(lines) else "")).strip()


def highlighted(lines: Iterable[str]) -> Sequence[RichLine]:
    """Highlight Python code. The result has exactly one line for each line given."""
    return _highlighted(tuple(line.rstrip().expandtabs(4).replace("\n", " ").replace("\r", " ") for line in lines))


@lru_cache(maxsize=64)
def _highlighted(lines: tuple[str, ...]) -> Sequence[RichLine]:
    if not 0 < len(lines) <= _MOST_HIGHLIGHTED_LINES:
        return [RichLine(line) for line in lines]
    from pygments.lexers.python import PythonLexer  # slow to load, and most runs show no source

    rows: list[list[Span]] = [[]]
    for _, token, text in PythonLexer().get_tokens_unprocessed("\n".join(lines) + "\n"):
        style = _style(str(token))
        first, *rest = text.split("\n")
        rows[-1].append(Span(first, style))
        rows += [[Span(piece, style)] for piece in rest]
    return [RichLine(*(span for span in row if span.text)) for row in rows[: len(lines)]]


@lru_cache(maxsize=128)
def _style(token: str) -> Style:
    return next((style for kind, style in _TOKEN_STYLES.items() if token.startswith(kind)), Style.PLAIN)
