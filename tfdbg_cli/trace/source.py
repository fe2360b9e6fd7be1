"""Where in the source a node came from."""

import os
import re
import site
import sysconfig
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Protocol


@dataclass(frozen=True, slots=True)
class Frame:
    file: str
    line: int
    function: str = ""
    first_line: int | None = None  # the line where the function starts
    code: str | None = None  # the line's text, where a model or recording carries it


class Stack(Protocol):
    """The Python stack that made a node. Most are never shown, so it may put off finding its lines until asked."""

    def frames(self) -> Sequence[Frame]:
        """Outermost first, without tfdbg's own frames."""


@dataclass(frozen=True, slots=True)
class ResolvedStack:
    """A stack whose lines are already known, as in a model file or a recording."""

    resolved: tuple[Frame, ...]

    def frames(self) -> Sequence[Frame]:
        return self.resolved


def user_frame(frames: Sequence[Frame]) -> Frame | None:
    """The innermost frame in the user's own code, or the innermost of all if every frame is in a library."""
    return next((frame for frame in reversed(frames) if is_user_file(frame.file)), frames[-1] if frames else None)


def program_frames(frames: Sequence[Frame]) -> Sequence[Frame]:
    """The frames without those of whatever launched the program, such as the `python -c` that starts a worker."""
    for position, frame in enumerate(frames):
        if frame.file != "<string>" and is_user_file(frame.file):
            return frames[position:]
    return frames


@cache
def is_user_file(file: str) -> bool:
    # A model or a recording may come from another machine, so libraries are also known by their folders' names.
    installed = re.search(r"[/\\](site-packages|dist-packages|lib[/\\]python3\.\d+)[/\\]", file)
    generated = file.startswith(("<frozen", "<eval_with_key", "<autograph"))
    return not (installed or generated or is_own_file(file) or file.startswith(_library_folders()))


@cache
def is_own_file(file: str) -> bool:
    """Whether a file is part of tfdbg."""
    package = Path(__file__).parents[1]
    folders = (package, package.resolve(), (package / "handlers").resolve(), (package / "ui").resolve())
    return file.startswith(tuple(f"{folder}{os.sep}" for folder in folders))


@cache
def _library_folders() -> tuple[str, ...]:
    folders = (sysconfig.get_path("stdlib"), sysconfig.get_path("scripts"), *site.getsitepackages()[-1:])
    return tuple(folder + os.sep for folder in folders)
