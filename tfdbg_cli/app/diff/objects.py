"""Runs one side of `diff`, or the target of an assertion, whatever kind of Python object it and its feed are."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

import numpy as np

from tfdbg_cli.app.diff.plain_python import call_plainly, is_plain_python
from tfdbg_cli.app.diff.results import run_of_returned, to_value
from tfdbg_cli.app.diff.sides import (
    Collector,
    LoadedModel,
    SavedOutputs,
    SideRuns,
    kind_of_side,
    read_recording,
    record_script,
    run_model,
    saved_outputs,
)
from tfdbg_cli.app.plugins import feeder_for, format_of_file, format_of_object, runtime_of, runtime_of_call
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.runtimes.adapter import Attachment, Wrapper
from tfdbg_cli.runtimes.declaration import Arguments, Feeder
from tfdbg_cli.runtimes.models import ModelFormat, RunnableModel
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, widened


def loaded(target: object) -> object:
    """A LoadedModel for a model that tfdbg can load and feed by itself, and SavedOutputs for files of results."""
    target = _unwrapped(target)
    if isinstance(target, str) and (saved := saved_outputs(target)):
        return saved
    model_format = _model_format(target)
    if model_format is None:
        return target
    return LoadedModel(target if isinstance(target, str) else type(target).__name__, model_format.load(target))


def run_side(target: object, feed: object, other: SideRuns | None, cleanup: ExitStack) -> SideRuns:
    """`target` is what `loaded` gave. `other` is the side that has already run; a model with no feed takes its feed."""
    if isinstance(target, Run):
        return SideRuns(f"run #{target.number}", [target])
    if isinstance(target, LoadedModel):
        return _run_model(target.description, target.model, feed, other)
    if isinstance(target, SavedOutputs):
        return target.next_side()
    if isinstance(target, str):
        is_script = kind_of_side(target) is TargetKind.SCRIPT
        return record_script(target, cleanup) if is_script else read_recording(target)
    description = getattr(target, "__name__", type(target).__name__)
    if not callable(target) or runtime_of(target):
        return _traced(description, target, feed)
    first, second = (_plain, _traced) if is_plain_python(target, feed) else (_traced, _plain)
    try:
        return first(description, target, feed)
    except (TypeError, AttributeError) as error:
        # What a function refers to does not prove what it takes: `lambda x: x.relu()` takes a runtime's tensor, and
        # one that calls `torch.from_numpy` takes an array.
        with suppress(Exception):
            return second(description, target, feed)
        raise error


def _plain(description: str, target: Any, feed: object) -> SideRuns:
    returned = call_plainly(target, feed if isinstance(feed, Mapping) else _positional(feed))
    return SideRuns(description, [run_of_returned(description, returned)])


def _traced(description: str, target: object, feed: object) -> SideRuns:
    collector, unseen, returned = Collector(), list[Unseen](), None
    try:
        with collecting_unseen(unseen):
            returned = call_object(target, feed, collector)
    except Exception:
        if not any(execution.error for run in collector.runs[-1:] for execution in run.executions):
            raise
    if not collector.runs or _has_untraced_array(returned, collector.runs):
        return SideRuns(description, [run_of_returned(description, returned)], unseen=unseen)
    return SideRuns(description, collector.runs, unseen=unseen)


def _has_untraced_array(returned: object, runs: Sequence[Run]) -> bool:
    """Whether a function went on in numpy after its last op. Comparing its ops would then miss what it returns."""
    arrays = [leaf for leaf in leaves(returned) if isinstance(leaf, np.ndarray) and leaf.dtype.kind in "biufc"]
    if not arrays or len(runs) > 1:
        return False
    values = [value for result in runs[0].results if (value := result.value_or_none()) is not None]
    return not all(
        any(np.array_equal(array.ravel(), widened(value).ravel(), equal_nan=True) for value in values)
        for array in arrays
    )


def compiled_twin(a: object, b: object) -> object:
    """The side that is the other side compiled, or None. One call of it gives both sides, and updates buffers once."""
    a, b = _unwrapped(a), _unwrapped(b)
    for plain, compiled in ((a, b), (b, a)):
        if callable(compiled) and _feeder_of(compiled).uncompiled(compiled) is plain:
            return compiled
    return None


def same_randomness(target: object) -> AbstractContextManager[None]:
    """For the side that runs first: afterwards the other side draws the same random numbers."""
    return _feeder_of(_unwrapped(target)).randomness_restored()


def _feeder_of(target: object) -> Feeder:
    runtime = runtime_of(target)
    if runtime is None and callable(target):
        with suppress(Unsupported):
            runtime = runtime_of_call(target, ())
    return feeder_for(runtime)


def _unwrapped(target: object) -> object:
    if isinstance(target, os.PathLike):
        return os.fspath(target)
    return target._target if isinstance(target, Wrapper) else target


def _model_format(target: object) -> ModelFormat | None:
    if isinstance(target, str):
        return format_of_file(target) if kind_of_side(target) is TargetKind.MODEL else None
    return format_of_object(target)


def _run_model(description: str, model: RunnableModel, feed: object, other: SideRuns | None) -> SideRuns:
    notices: list[str] = []
    if feed is None:
        values = other.feed if other else model.complete_feed({}, [], notices)
    else:
        values = values_by_name(description, model, feed)
    return run_model(description, model, values, notices)


def values_by_name(description: str, model: RunnableModel, feed: object) -> dict[str, Value]:
    """They are copies, since a generator may fill the same array again while a run on it is still kept."""
    if not isinstance(feed, Mapping):
        names = model.required_inputs()
        if len(names) != len(_positional(feed)):
            raise BadArguments(f"{description} takes {', '.join(names) or 'no inputs'}; give a value for each.")
        feed = dict(zip(names, _positional(feed), strict=True))
    return {name: to_value(data).copy() for name, data in feed.items()}


def _positional(feed: object) -> Sequence[object]:
    if feed is None:
        return ()
    return feed if isinstance(feed, tuple | list) else [feed]


def call_object(target: Any, feed: object, observer: Observer) -> object:
    """Call a module or a function once. Returns what a function returned, and None for a runtime's own object."""
    runtime = runtime_of(target)
    if not feeder_for(runtime).can_call(target):
        raise Unsupported(
            f"This {type(target).__name__} cannot be run on a feed. Give a model, a module, a function or a recording."
        )
    is_function = runtime is None
    runtime = runtime or runtime_of_call(target, feed)

    def converted(data: object) -> object:
        """Another runtime's tensor becomes a numpy array."""
        return data if runtime_of(data) in (None, runtime) else to_value(data)

    arguments: Arguments
    if isinstance(feed, Mapping):
        arguments = {name: converted(data) for name, data in feed.items()}
    else:
        arguments = [converted(data) for data in _positional(feed)]
    wrapped, returned = decorate(target, Attachment(observer), runtime), list[object]()

    def keeping_result(*args: object, **kwargs: object) -> None:
        returned.append(wrapped(*args, **kwargs))

    feeder_for(runtime).call(target, keeping_result if is_function else wrapped, arguments)
    return returned[0] if returned else None
