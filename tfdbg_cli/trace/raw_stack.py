"""Python stacks, captured as code objects and offsets and turned into lines only when shown."""

import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType, SimpleNamespace
from typing import Any, cast

from tfdbg_cli.trace.source import Frame, is_own_file, is_user_file


class RawStack(list[Any]):
    """A flat list of code objects, each followed by its instruction offset, with the innermost call first.

    It is flat because one is captured for every op. It keeps no frame alive, and so none of the program's variables.
    """

    __slots__ = ()

    def frames(self) -> Sequence[Frame]:
        resolved = (_resolve(code, code.co_filename, at) for code, at in zip(self[-2::-2], self[::-2], strict=True))
        return [frame for frame in resolved if not is_own_file(frame.file)]

    def calls(self) -> Sequence[tuple[CodeType, int]]:
        """The code and the instruction offset of each frame, outermost first."""
        return [call for call in zip(self[-2::-2], self[::-2], strict=True) if not is_own_file(call[0].co_filename)]

    def site(self) -> tuple[int, ...]:
        """A key that is equal for stacks captured at the same place. It uses ids, as hashing code is slow."""
        return (*map(id, self[::2]), *self[1::2])


def capture_stack(start: FrameType | None = None) -> RawStack:
    """The stack from a frame outwards; by default the caller's."""
    frame: FrameType | None = start or sys._getframe().f_back
    stack: list[Any] = []  # Python appends to a plain list faster than to a subclass
    while frame is not None:
        if (code := frame.f_code) is _CALL_FROM and frame in _stacks_in_use:
            stack += _stacks_in_use[frame]
            break
        stack.append(code)
        stack.append(frame.f_lasti)
        frame = frame.f_back
    return RawStack(stack)


def call_from(stack: RawStack, function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call a function as if from another place: the stacks that are captured during the call end in `stack`."""
    _stacks_in_use[sys._getframe()] = stack
    try:
        return function(*args, **kwargs)
    finally:
        del _stacks_in_use[sys._getframe()]


_CALL_FROM = call_from.__code__
_stacks_in_use: dict[FrameType, RawStack] = {}


def program_frame(frame: FrameType) -> FrameType:
    """The nearest frame that is not tfdbg's own. For a `call_from`, it is a stand-in with only the code and line."""
    while frame.f_back and is_own_file(frame.f_code.co_filename):
        if frame.f_code is _CALL_FROM and (stack := _stacks_in_use[frame]):
            line = _resolve(stack[0], stack[0].co_filename, stack[1]).line
            return cast(FrameType, SimpleNamespace(f_code=stack[0], f_lineno=line))
        frame = frame.f_back
    return frame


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
