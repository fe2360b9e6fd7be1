"""What `results_only.py` needs to know of a framework. Declaring it imports nothing, not even numpy."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class PublicCalls:
    """Where a framework's results can be seen. Names have the form "package.module:Class.method"."""

    methods: Sequence[str] = ()  # each call of one of these is a run
    transforms: Sequence[str] = ()  # functions that return a function, each call of which is a run
    to_numpy: Callable[[Any], object] = lambda native: native  # gives what numpy.asarray can read
    is_tracing: str | None = None  # a function that says whether a compiler, and not the program, makes the call
