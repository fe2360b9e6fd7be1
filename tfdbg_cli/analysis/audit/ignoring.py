"""The findings that the user has said are meant, by `--ignore` or by a `# tfdbg: ignore[RULE]` comment."""

import linecache
import os
import re
import tokenize
from collections.abc import Callable, Collection, Sequence
from contextlib import suppress
from pathlib import PurePath

from tfdbg_cli.analysis.audit.findings import AuditFinding
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import did_you_mean

SourceLines = Callable[[str], Sequence[str]]  # gives a file's lines

_COMMENT = re.compile(r"#\s*tfdbg:\s*ignore\[([^\]]*)\]")


class Ignored:
    """A line covers every finding that has a place there, or in a function that was called from there."""

    def __init__(
        self, patterns: Sequence[str], rule_names: Collection[str], source: SourceLines = linecache.getlines
    ) -> None:
        """Raises BadArguments for a pattern that is neither a rule nor FILE:LINE."""
        self.rules = {pattern for pattern in patterns if pattern in rule_names}
        self._lines: list[tuple[PurePath, str, int]] = []  # the file as typed and in full, and the line
        self._source = source
        self._comments: dict[str, dict[int, set[str]]] = {}
        for pattern in patterns:
            file, _, line = pattern.rpartition(":")
            if file and line.isdecimal():
                self._lines.append((PurePath(file), os.path.realpath(file), int(line)))
            elif pattern not in self.rules:
                raise BadArguments(f'"{pattern}" is neither a rule nor FILE:LINE.{did_you_mean(pattern, rule_names)}')

    def covers(self, finding: AuditFinding) -> bool:
        lines = {line for place in finding.places for line in (place.line, *place.callers)}
        return finding.rule in self.rules or any(
            self._is_named(file, line) or finding.rule in self._commented(file).get(line, ())
            for file, line in lines
            if file and line
        )

    def _is_named(self, file: str, line: int) -> bool:
        return any(
            line == number
            and (os.path.realpath(file) == full or PurePath(file).parts[-len(typed.parts) :] == typed.parts)
            for typed, full, number in self._lines
        )

    def _commented(self, file: str) -> dict[int, set[str]]:
        if file not in self._comments:
            self._comments[file] = rules_ignored_by_line(self._source(file))
        return self._comments[file]


def rules_ignored_by_line(lines: Sequence[str]) -> dict[int, set[str]]:
    """A comment covers every line of its statement. One that stands alone covers the statement below it."""
    ignored: dict[int, set[str]] = {}
    rules: set[str] = set()
    first = 1
    remaining = (line.rstrip("\n") + "\n" for line in lines)
    with suppress(tokenize.TokenError, SyntaxError):  # the file has changed since it ran, or is not Python
        for token in tokenize.generate_tokens(lambda: next(remaining, "")):
            if token.type == tokenize.COMMENT:
                rules.update(name.strip() for names in _COMMENT.findall(token.string) for name in names.split(","))
            elif token.type == tokenize.NEWLINE:
                if rules:
                    ignored |= dict.fromkeys(range(first, token.start[0] + 1), rules)
                rules, first = set(), token.start[0] + 1
    return ignored
