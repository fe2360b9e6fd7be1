"""Reads the goal, the nodes to keep, the error function and the inputs, in the forms that users give them."""

import json
import math
import os
import runpy
import sys
from collections.abc import Iterable, Mapping
from importlib import import_module
from pathlib import Path
from typing import Any

import numpy as np

from tfdbg_cli.analysis.precision.error import ErrorFunction
from tfdbg_cli.analysis.precision.verification import ReadFeed
from tfdbg_cli.app.plugins import feeder_for, runtime_of
from tfdbg_cli.core.errors import BadArguments, BadInput, describe_exception
from tfdbg_cli.runtimes.models import RunnableModel
from tfdbg_cli.trace.conversion import Values
from tfdbg_cli.trace.values import Value


def goal_of(given: float | str, is_relative: bool) -> float:
    """A fraction such as 0.01, or a percentage such as "1%"."""
    text = str(given).strip()
    try:
        goal = float(text.removesuffix("%")) / (100 if text.endswith("%") else 1)
    except ValueError:
        goal = math.nan
    if not 0 <= goal < math.inf:
        raise BadArguments(f'"{given}" is not an error to stay within. Give a fraction such as 0.01, or 1%.')
    if is_relative and goal >= 1:
        meant = "" if text.endswith("%") else f" For {text} percent, give {text}% or {goal / 100:g}."
        raise BadArguments(f"A relative error of {text} would let every result be wrong.{meant}")
    return goal


def names_to_keep(given: Iterable[str | os.PathLike[str]]) -> list[str]:
    """Each item is a node's name, or a file with a JSON list of names."""
    names = []
    for item in (os.fspath(entry) for entry in given):
        if not (item.lower().endswith(".json") or os.path.isfile(item)):
            names.append(item)
            continue
        try:
            listed = json.loads(Path(item).read_bytes())
        except OSError as error:
            raise BadInput(f"{item} cannot be read: {error.strerror}.") from None
        except (ValueError, RecursionError):
            listed = None
        if not (isinstance(listed, list) and all(isinstance(name, str) for name in listed)):
            raise BadInput(f"{item} is not a JSON list of node names, such as tfdbg diff --save-nodes writes.")
        names += listed
    return names


def error_function(reference: str) -> ErrorFunction:
    """The function that FILE.py:NAME or MODULE:NAME names."""
    place, _, name = reference.rpartition(":")
    if not (place and name.isidentifier()):
        raise BadArguments(f'--error takes FILE.py:FUNCTION or MODULE:FUNCTION, and "{reference}" is neither.')
    is_file = place.endswith(".py")
    # As with python FILE.py and python -m MODULE, it can import what lies beside it.
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    try:
        function = (runpy.run_path(place) if is_file else vars(import_module(place))).get(name)
    except Exception as error:
        raise BadArguments(f"{place} cannot be loaded: {describe_exception(error)}") from None
    if not callable(function):
        raise BadArguments(f'{place} has no function "{name}".')
    return function  # type: ignore[no-any-return]


def spooled(model: RunnableModel, feeds: Any, folder: Path) -> tuple[ReadFeed, int]:
    """Read an iterable of feeds once, into files, so that any of them can be read again in flat memory."""
    count = 0
    for count, feed in enumerate([feeds] if isinstance(feeds, Mapping) else feeds, start=1):
        values = _fitted(model, feed, f"input {count - 1}")
        arrays = (value.astype(str) if value.dtype == object else value for value in values.values())
        np.savez(folder / f"feed{count - 1}.npz", np.array(list(values), str), *arrays)
    if not count:
        raise BadArguments("There are no inputs. Give a few dozen real ones.")

    def read(position: int) -> tuple[str, Values]:
        with np.load(folder / f"feed{position}.npz") as file:
            names, *arrays = (file[f"arr_{at}"] for at in range(len(file.files)))
        values = (array.astype(object) if array.dtype.kind == "U" else array for array in arrays)
        return f"input {position}", dict(zip(names.tolist(), values, strict=True))

    return read, count


def _fitted(model: RunnableModel, feed: Any, label: str) -> Values:
    """A feed is a dict by input name, a tuple of arguments or one array."""
    if not isinstance(feed, Mapping):
        arguments, names = feed if isinstance(feed, tuple) else (feed,), model.required_inputs()
        if len(arguments) != len(names):
            raise BadInput(f"In {label}: {model.name} takes {', '.join(names)}. Give each input as a dict by name.")
        feed = dict(zip(names, arguments, strict=True))
    try:
        values = {name: _as_array(value) for name, value in feed.items()}
        return model.fit_feed(model.name, values, [])
    except (BadInput, ValueError) as error:
        raise BadInput(f"In {label}: {error}") from None


def _as_array(given: Any) -> Value:
    """A tokenizer gives lists of numbers, and a data loader gives its own framework's tensors."""
    return np.asarray(given) if isinstance(given, list) else feeder_for(runtime_of(given)).to_value(given)
