"""The commands typed so far, kept between sessions."""

import os
from contextlib import suppress
from pathlib import Path

import platformdirs

from tfdbg_cli.shell.text import CONTROL_CHARACTER

_MAX_ENTRIES = 1000


class History:
    """`entries` is oldest first. If the file cannot be read or written, the history lasts only for this session."""

    def __init__(self) -> None:
        self.path: Path = platformdirs.user_state_path("tfdbg") / "history"
        lines: list[str] = []
        with suppress(OSError):
            lines = self.path.read_text(encoding="utf-8-sig", errors="replace").splitlines()
        self.entries = [line for line in lines if line.strip() and not CONTROL_CHARACTER.search(line)][-_MAX_ENTRIES:]
        if len(lines) > 2 * _MAX_ENTRIES:
            self._write(self.entries, "w")

    def add(self, line: str) -> None:
        line = line.strip()
        if line and self.entries[-1:] != [line] and not CONTROL_CHARACTER.search(line):
            self.entries.append(line)
            self._write([line], "a")

    def matching(self, text: str, anywhere: bool = False) -> list[str]:
        """The entries that start with the text, or with `anywhere` contain it. Newest first, without repeats."""
        newest_first = dict.fromkeys(reversed(self.entries))
        return [entry for entry in newest_first if (text in entry if anywhere else entry.startswith(text))]

    def _write(self, lines: list[str], mode: str) -> None:
        with suppress(OSError):
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with open(
                self.path, mode, encoding="utf-8", opener=lambda path, flags: os.open(path, flags, 0o600)
            ) as file:
                file.writelines(line + "\n" for line in lines)
