"""Recognises and calls a function that uses no runtime which tfdbg can trace, such as a numpy reference."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from itertools import islice

import numpy as np

from tfdbg_cli.app.diff.results import to_value
from tfdbg_cli.app.plugins import runtime_of
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.runtimes.declaration import Arguments, in_order

_TRACEABLE = {"torch", "jax", "jaxlib", "flax", "tensorflow", "keras", "tf_keras"}
_MOST_OBJECTS = 2000
_MOST_ITEMS = 64  # of one list or dict


def is_plain_python(function: object, feed: object) -> bool:
    """Whether it refers to no such runtime. One that is fed a runtime's tensors must also refer to numpy."""
    packages = set(_packages_behind(function))
    is_fed_tensors = any(map(runtime_of, leaves(feed)))
    return packages.isdisjoint(_TRACEABLE) and (not is_fed_tensors or not packages.isdisjoint({"numpy", "onnxruntime"}))


def _packages_behind(function: object) -> Iterator[str]:
    """The packages of what a function refers to, and of what that refers to in turn, the nearest first."""
    pending, seen = [function], {id(function)}
    for value in islice(pending, _MOST_OBJECTS):
        if inspect.ismodule(value):
            yield value.__name__.partition(".")[0]
            continue
        kinds = (value if inspect.isclass(value) else type(value)).__mro__
        owners = [*kinds, *([value] if inspect.isroutine(value) else [])]
        yield from (str(getattr(owner, "__module__", "")).partition(".")[0] for owner in owners)
        if inspect.isfunction(value):
            yield from _TRACEABLE.intersection(value.__code__.co_names)  # it may import the runtime itself
        for referent in _referents(value):
            if id(referent) not in seen:
                seen.add(id(referent))
                pending.append(referent)


def _referents(value: object) -> list[object]:
    if isinstance(value, partial):
        return [value.func, value.args, value.keywords]
    if inspect.ismethod(value):
        return [value.__func__, value.__self__]
    if inspect.isfunction(value):
        with suppress(ValueError):  # a variable of its closure is not set yet
            found = inspect.getclosurevars(value)
            return [*found.nonlocals.values(), *found.globals.values(), *(value.__defaults__ or ())]
    if isinstance(value, list | tuple | dict):
        return list(islice(value.values() if isinstance(value, dict) else value, _MOST_ITEMS))
    if inspect.isclass(value) or not hasattr(value, "__dict__"):
        return []
    return [*vars(value).values(), *([type(value).__call__] if callable(value) else [])]


def call_plainly(function: Callable[..., object], feed: Arguments) -> object:
    """Call a function on copies of the feed, as numpy arrays. A dict gives keyword arguments, if it takes them."""

    def argument(data: object) -> object:
        return np.array(to_value(data)) if runtime_of(data) or isinstance(data, np.ndarray) else data

    if isinstance(feed, Mapping) and _takes_keywords(function, feed):
        return function(**{name: argument(data) for name, data in feed.items()})
    return function(*map(argument, in_order(feed)))


def _takes_keywords(function: Callable[..., object], feed: Mapping[str, object]) -> bool:
    try:
        inspect.signature(function).bind(**feed)
    except (TypeError, ValueError):
        return False
    return True
