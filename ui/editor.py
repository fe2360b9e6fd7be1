"""The full screen's command line: Emacs keys, history and Tab completion. It draws nothing."""

import re
from collections.abc import Callable
from dataclasses import dataclass

from tfdbg_cli.service.protocol import Completions
from tfdbg_cli.ui.history import History

_WORD_BEFORE = re.compile(r"\W*\w*")
_BIG_WORD_BEFORE = re.compile(r"\s*\S*")


@dataclass
class Choices:
    """The completion candidates that are listed on the screen. Each further Tab puts the next one in the line."""

    names: list[str]
    replacements: list[str]
    start: int
    chosen: int | None = None


class Editor:
    """The text being typed and its cursor. `press` takes urwid's name of a key."""

    def __init__(self, history: History, complete: Callable[[str, int], Completions]) -> None:
        self.text = ""
        self.cursor = 0
        self.choices: Choices | None = None
        self.history = history
        self._complete = complete
        self._recalled: list[str] = []  # what was typed, then the entries that match it
        self._recall_position = 0
        self._killed = ""

    @property
    def suggestion(self) -> str:
        """The rest of the latest command that starts as this one does."""
        if not self.text or self.cursor < len(self.text) or self.choices or self._recalled:
            return ""
        return next(iter(self.history.matching(self.text)), "")[len(self.text) :]

    def take(self) -> str:
        """Clear the line, and return the text that it held."""
        text = self.text
        self.text, self.cursor, self.choices, self._recalled = "", 0, None, []
        return text

    def press(self, key: str) -> None:
        if key not in ("tab", "shift tab"):
            self.choices = None
        if key not in ("up", "down", "ctrl p", "ctrl n", "ctrl r"):
            self._recalled = []
        match key:
            case "tab" | "shift tab":
                self._tab(1 if key == "tab" else -1)
            case "up" | "ctrl p" | "ctrl r":
                self._recall(1, anywhere=key == "ctrl r")
            case "down" | "ctrl n":
                self._recall(-1)
            case "right" | "ctrl f" | "end" | "ctrl e" if self.suggestion:
                self._replace(self.cursor, self.cursor, self.suggestion)
            case "ctrl y":
                self._replace(self.cursor, self.cursor, self._killed)
            case "ctrl t" if len(self.text) > 1 and self.cursor:
                end = min(self.cursor + 1, len(self.text))
                self._replace(end - 2, end, self.text[end - 2 : end][::-1])
            case _ if len(key) == 1:
                self._replace(self.cursor, self.cursor, key if key.isprintable() else " ")
            case _:
                self._move_or_delete(key)

    def _move_or_delete(self, key: str) -> None:
        cursor, end = self.cursor, len(self.text)
        left, right = max(cursor - 1, 0), min(cursor + 1, end)
        word_start = cursor - _length(_WORD_BEFORE, self.text[:cursor][::-1])
        word_end = cursor + _length(_WORD_BEFORE, self.text[cursor:])
        moves = {
            ("left", "ctrl b"): left,
            ("right", "ctrl f"): right,
            ("home", "ctrl a"): 0,
            ("end", "ctrl e"): end,
            ("meta b", "meta left", "ctrl left"): word_start,
            ("meta f", "meta right", "ctrl right"): word_end,
        }
        self.cursor = next((target for keys, target in moves.items() if key in keys), cursor)
        deletions = {"backspace": left, "ctrl h": left, "delete": right, "ctrl d": right}
        kills = {
            "ctrl u": 0,
            "ctrl k": end,
            "ctrl w": cursor - _length(_BIG_WORD_BEFORE, self.text[:cursor][::-1]),
            "meta backspace": word_start,
            "meta d": word_end,
        }
        if (target := (deletions | kills).get(key)) is not None:
            start, stop = sorted((cursor, target))
            if key in kills and start < stop:
                self._killed = self.text[start:stop]
            self._replace(start, stop, "")

    def _replace(self, start: int, end: int, text: str) -> None:
        self.text = self.text[:start] + text + self.text[end:]
        self.cursor = start + len(text)

    def _recall(self, steps: int, anywhere: bool = False) -> None:
        if not self._recalled:
            older = [entry for entry in self.history.matching(self.text, anywhere) if entry != self.text]
            self._recalled, self._recall_position = [self.text, *older], 0
        self._recall_position = min(max(self._recall_position + steps, 0), len(self._recalled) - 1)
        self._replace(0, len(self.text), self._recalled[self._recall_position])

    def _tab(self, steps: int) -> None:
        if choices := self.choices:
            position = min(steps, 0) if choices.chosen is None else choices.chosen + steps
            choices.chosen = position % len(choices.names)
            self._replace(choices.start, self.cursor, choices.replacements[choices.chosen])
            return
        found = self._complete(self.text, self.cursor)
        if found.common is not None:
            self._replace(found.start, self.cursor, found.common)
        if len(found.candidates) > 1:
            self.choices = Choices(list(found.candidates), list(found.candidates.values()), found.start)


def _length(pattern: re.Pattern[str], text: str) -> int:
    match = pattern.match(text)
    return match.end() if match else 0
