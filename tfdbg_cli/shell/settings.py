"""The user's settings, kept as `name = value` lines that may be edited by hand."""

from contextlib import suppress
from functools import cached_property
from pathlib import Path

import platformdirs

from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.recording.format.folder import open_folder

DEFAULTS: dict[str, int] = {"graph_recursion_depth": 20, "mouse_mode": True}
_TRUTH = dict.fromkeys(("true", "on", "yes", "1"), True) | dict.fromkeys(("false", "off", "no", "0"), False)


def _parse(name: str, text: str) -> int:
    if name not in DEFAULTS:
        raise BadArguments(f'No setting "{name}".{did_you_mean(name, DEFAULTS)} (config show lists them)')
    if isinstance(DEFAULTS[name], bool):
        if text.lower() not in _TRUTH:
            raise BadArguments(f'{name} is true or false, not "{text}".')
        return _TRUTH[text.lower()]
    with suppress(ValueError):
        if int(text) > 0:
            return int(text)
    raise BadArguments(f'{name} is a whole number above zero, not "{text}".')


def _entry(line: str) -> tuple[str, str]:
    name, _, value = line.partition("#")[0].partition("=")
    return name.strip(), value.strip().strip("\"'")


def spell(value: int) -> str:
    return str(value).lower()


class Settings:
    """The file is read at first use. A line that does not parse is skipped and noted in `problems`."""

    def __init__(self) -> None:
        self.path: Path = platformdirs.user_config_path("tfdbg") / "config"
        self._problems: list[str] = []

    @property
    def graph_recursion_depth(self) -> int:
        return self.values["graph_recursion_depth"]

    @property
    def mouse_mode(self) -> bool:
        return bool(self.values["mouse_mode"])

    @property
    def problems(self) -> list[str]:
        self.values  # noqa: B018 (reads the file)
        return self._problems

    @cached_property
    def values(self) -> dict[str, int]:
        values = dict(DEFAULTS)
        try:
            lines = self._lines()
        except (OSError, UnicodeError) as error:
            self._problems.append(f"{self.path} cannot be read, so the defaults apply: {error}")
            return values
        for number, (name, text) in enumerate(map(_entry, lines), start=1):
            try:
                if name:
                    values[name] = _parse(name, text)
            except BadArguments as error:
                self._problems.append(f"Line {number} of {self.path} is skipped: {error}")
        return values

    def set(self, name: str, text: str) -> None:
        """Change a setting for this session."""
        self.values[name] = _parse(name, text)

    def save(self, name: str) -> None:
        """Write one setting to the file, leaving its other lines as they are."""
        lines = [line for line in self._lines() if _entry(line)[0] != name]
        path = self.path.resolve()  # it may be a link into the user's dotfiles
        path.parent.mkdir(parents=True, exist_ok=True)
        text = "\n".join([*lines, f"{name} = {spell(self.values[name])}", ""])
        open_folder(path.parent).write(path.name, text.encode())  # atomic, so a full disk leaves the old file intact

    def _lines(self) -> list[str]:
        try:
            return self.path.read_text(encoding="utf-8-sig").splitlines()
        except (FileNotFoundError, NotADirectoryError):
            return []
