"""Python stacks, captured as code objects and offsets and turned into lines only when shown."""

import sys
from collections.abc import Iterator, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any

from tfdbg_cli.trace.source import Frame, is_own_file, is_user_file


class RawStack(list[Any]):
    """A flat list of code objects, each followed by its instruction offset, with the innermost call first.

    It is flat because one is captured for every op. It keeps no frame alive, and so none of the program's variables.
    """

    __slots__ = ()

    def frames(self) -> Sequence[Frame]:
        resolved = (_resolve(code, code.co_filename, at) for code, at in zip(self[-2::-2], self[::-2], strict=True))
        return [frame for frame in resolved if not is_own_file(frame.file)]

    def site(self) -> tuple[int, ...]:
        """A key that is equal for stacks captured at the same place. It uses ids, as hashing code is slow."""
        return (*map(id, self[::2]), *self[1::2])


def capture_stack(start: FrameType | None = None) -> RawStack:
    """The stack from a frame outwards; by default the caller's."""
    frame: FrameType | None = start or sys._getframe().f_back
    stack = RawStack()
    while frame is not None:
        stack += frame.f_code, frame.f_lasti
        frame = frame.f_back
    return stack


def user_frames() -> Iterator[FrameType]:
    """The frames of the user's own code on this thread, innermost first."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if is_user_file(frame.f_code.co_filename):
            yield frame
        frame = frame.f_back


# The file is part of the key because code objects from different files can be equal.
@lru_cache(maxsize=1 << 16)
def _resolve(code: CodeType, file: str, offset: int) -> Frame:
    line = next((line for start, end, line in code.co_lines() if start <= offset < end), None)
    return Frame(file, line or code.co_firstlineno, code.co_qualname, code.co_firstlineno)
