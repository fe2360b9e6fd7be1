r"""The one tokenizer, for running a line and for completing it.

Words are split at spaces. '...' and "..." are literal, and $'...' reads \n, \x1b and \u202e as bash does.
[...] and `...` keep their spaces and stay in the word. Any other backslash is itself, as regular expressions need.
"""

import re
from dataclasses import dataclass

from tfdbg_cli.shell.text import CONTROL_CHARACTER, escape_controls

_PIECE = re.compile(
    r"""\$'(?P<escaped>(?:[^'\\]|\\.?)*+)(?P<escaped_end>')?
      | '(?P<single>[^']*)(?P<single_end>')?
      | "(?P<double>[^"]*)(?P<double_end>")?
      | `[^`]*`?
      | \\[\[\]\\]
      | [^\s'"`\[\\$]+
      | \S""",
    re.VERBOSE | re.DOTALL,
)
_SPACES = re.compile(r"\s*")
_BRACKET = re.compile(r"\\.|[\[\]]")
_ESCAPE = re.compile(r"\\(?:x([0-9a-fA-F]{2})|u([0-9a-fA-F]{4})|(.))", re.DOTALL)
_NEEDS_QUOTES = re.compile(r"""^[->]|[\s'"`\[\]\\]|\$$""")
_MAX_PATH_LENGTH = 1024
_FILE_NAME = re.compile(r"[\w./~ :\\-]*(?:[/\\][\w.~ -]*\w|\w\.[A-Za-z]\w*)")
_OPERAND = re.compile(r"-?(?:np|numpy|math|tensor|datum)\..*|(?:[-/]|[\d.]++(?:e-?\d+)?|inf|nan)+", re.IGNORECASE)


@dataclass(frozen=True)
class Word:
    """A word without its quotes, and where it stands in the line."""

    text: str
    start: int
    end: int
    quoted: bool = False  # it opens with a quote, so it is neither a flag nor a redirection
    closed: bool = True  # no quote is left open

    @property
    def redirects(self) -> bool:
        return not self.quoted and self.text.startswith(">")


@dataclass(frozen=True)
class Redirection:
    path: str
    append: bool
    start: int


def tokenize(line: str) -> list[Word]:
    """Split a line into words. It never fails, since completion gives it half-typed lines."""
    closing = _closing_brackets(line)
    words: list[Word] = []
    position = _skip_spaces(line, 0)
    while position < len(line):
        start, pieces, closed = position, [], True
        while piece := _PIECE.match(line, position):
            if position in closing:
                pieces.append(line[position : closing[position]])
                position = closing[position]
                continue
            kind = (piece.lastgroup or "").removesuffix("_end")
            text = piece[kind or 0]
            pieces.append(_ESCAPE.sub(_unescape, text) if kind == "escaped" else text)
            closed = not kind or piece[kind + "_end"] is not None
            position = piece.end()
        words.append(Word("".join(pieces), start, position, line.startswith(("'", '"', "$'"), start), closed))
        position = _skip_spaces(line, position)
    return words


def quote(name: str) -> str:
    """Quote a name so that it is read back as exactly one positional word. A slice may be appended to the result."""
    if CONTROL_CHARACTER.search(name) or ("'" in name and '"' in name):
        return "$'" + escape_controls(name.replace("\\", "\\\\").replace("'", "\\'")) + "'"
    if name and not _NEEDS_QUOTES.search(name):
        return name
    return f'"{name}"' if "'" in name else f"'{name}'"


def trailing_redirection(words: list[Word]) -> tuple[list[Word], Redirection | None]:
    """Take `> file`, `>file` or `>> file` off the end."""
    if len(words) >= 2 and words[-2].redirects and words[-2].text in (">", ">>"):
        return words[:-2], Redirection(words[-1].text, words[-2].text == ">>", words[-2].start)
    if words and words[-1].redirects and (path := words[-1].text.lstrip(">")):
        return words[:-1], Redirection(path, words[-1].text.startswith(">>"), words[-1].start)
    return words, None


def is_plainly_a_file(text: str) -> bool:
    """Whether text after `>` has a folder or an extension, and cannot be the right side of a comparison."""
    return len(text) <= _MAX_PATH_LENGTH and bool(_FILE_NAME.fullmatch(text)) and not _OPERAND.fullmatch(text)


def _skip_spaces(line: str, position: int) -> int:
    spaces = _SPACES.match(line, position)
    return spaces.end() if spaces else position


def _closing_brackets(line: str) -> dict[int, int]:
    """For each `[` that is closed, the position after its `]`."""
    closing: dict[int, int] = {}
    opened: list[int] = []
    for bracket in _BRACKET.finditer(line):
        if bracket[0] == "[":
            opened.append(bracket.start())
        elif bracket[0] == "]" and opened:
            closing[opened.pop()] = bracket.end()
    return closing


def _unescape(escape: re.Match[str]) -> str:
    if code := escape[1] or escape[2]:
        return chr(int(code, 16))
    return {"n": "\n", "r": "\r", "t": "\t", "\\": "\\", "'": "'"}.get(escape[3], escape[0])
