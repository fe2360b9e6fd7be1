"""Source frames and scopes of a jaxpr's equations."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from types import CodeType

import jax

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.trace.source import Frame, is_own_file, is_user_file

Site = tuple[tuple[CodeType, int], ...]  # the code and the bytecode offset of each frame, outermost first

_JAX_FOLDER = os.path.dirname(jax.__file__) + os.sep
# Functions such as softmax are written as several primitives, which read better under the function's name.
_COMPOSITE_FILES = internals.source_folders("nn", "scipy", "ops")


@dataclass(frozen=True, slots=True)
class SiteStack:
    site: Site

    def frames(self) -> Sequence[Frame]:
        return [
            Frame(code.co_filename, internals.line_of(code, offset), code.co_qualname, code.co_firstlineno)
            for code, offset in self.site
        ]

    def calls(self) -> Site:
        return self.site


def is_jax_file(file: str) -> bool:
    return file.startswith(_JAX_FOLDER)


@cache
def _is_shown(file: str) -> bool:
    return not (is_jax_file(file) or is_own_file(file) or file.endswith("contextlib.py"))


def site_of(traceback: internals.Traceback | None) -> Site:
    """The frames that are not JAX's own. An equation's traceback begins at the function that was traced."""
    return tuple(frame for frame in internals.raw_frames(traceback) if _is_shown(frame[0].co_filename))


def current_site() -> Site:
    """Where the program is now. In an eager backward pass, this is the site of the forward op."""
    return site_of(internals.current_source().traceback)


def composite_of(traceback: internals.Traceback | None) -> str | None:
    """The function of jax.nn or jax.scipy that the program called, if that is where an equation came from."""
    called = None
    for code, _ in reversed(internals.raw_frames(traceback)):
        if _is_shown(code.co_filename):
            return called
        if code.co_filename.startswith(_COMPOSITE_FILES) and code.co_name.isidentifier():
            called = code.co_name.lstrip("_")
    return None


def module_classes(site: Site) -> list[str]:
    """The classes whose `__call__` is on the stack. They serve as scopes for a library, such as NNX, that sets none."""
    return [
        code.co_qualname.split(".")[-2]
        for code, _ in site
        if code.co_qualname.endswith(".__call__")
        and (is_user_file(code.co_filename) or f"{os.sep}nn{os.sep}" in code.co_filename)
    ]
