"""Runs one side of `diff`, or the target of an assertion, whatever kind of Python object it and its feed are."""

import os
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, suppress
from typing import Any

from tfdbg_cli.app.diff.sides import Collector, SideRuns, kind_of_side, read_recording, record_script, run_model
from tfdbg_cli.app.plugins import feeder_for, format_of_file, format_of_object, runtime_of, runtime_of_call
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.core.unseen import Unseen, collecting_unseen
from tfdbg_cli.runtimes.adapter import Attachment, Wrapper
from tfdbg_cli.runtimes.declaration import Arguments, Feeder
from tfdbg_cli.runtimes.models import ModelFormat, RunnableModel
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value


def is_model(target: object) -> bool:
    """Whether it is a model that tfdbg can load and feed by itself, as a file or as an object."""
    return _model_format(_unwrapped(target)) is not None


def run_side(target: object, feed: object, other: SideRuns | None, cleanup: ExitStack) -> SideRuns:
    """`other` is the side that has already run. A model that is given no feed takes that side's."""
    target = _unwrapped(target)
    if isinstance(target, Run):
        return SideRuns(f"run #{target.number}", [target])
    if model_format := _model_format(target):
        return _run_model(target, model_format.load(target), feed, other)
    if isinstance(target, str):
        is_script = kind_of_side(target) is TargetKind.SCRIPT
        return record_script(target, cleanup) if is_script else read_recording(target)
    collector = Collector()
    unseen: list[Unseen] = []
    try:
        with collecting_unseen(unseen):
            call_object(target, feed, collector)
    except Exception:
        if not any(execution.error for run in collector.runs[-1:] for execution in run.executions):
            raise
    description = getattr(target, "__name__", type(target).__name__)
    if not collector.runs:
        raise Unsupported(f"{description} ran no tensor op that tfdbg can watch.")
    return SideRuns(description, collector.runs, unseen=unseen)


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


def _run_model(target: object, model: RunnableModel, feed: object, other: SideRuns | None) -> SideRuns:
    notices: list[str] = []
    description = target if isinstance(target, str) else type(target).__name__
    if feed is None:
        values = other.feed if other else model.complete_feed({}, [], notices)
    elif isinstance(feed, Mapping):
        values = {name: _to_value(data) for name, data in feed.items()}
    else:
        names = model.required_inputs()
        if len(names) != len(_positional(feed)):
            raise BadArguments(f"{description} takes {', '.join(names) or 'no inputs'}; give a value for each.")
        values = dict(zip(names, map(_to_value, _positional(feed)), strict=True))
    return run_model(description, model, values, notices)


def _positional(feed: object) -> Sequence[object]:
    if feed is None:
        return ()
    return feed if isinstance(feed, tuple | list) else [feed]


def _to_value(data: object) -> Value:
    return feeder_for(runtime_of(data)).to_value(data)


def call_object(target: Any, feed: object, observer: Observer) -> None:
    """Call a module or a function once."""
    runtime = runtime_of(target)
    if not feeder_for(runtime).can_call(target):
        raise Unsupported(
            f"This {type(target).__name__} cannot be run on a feed. Give a model, a module, a function or a recording."
        )
    runtime = runtime or runtime_of_call(target, feed)

    def converted(data: object) -> object:
        """Another runtime's tensor becomes a numpy array."""
        return data if runtime_of(data) in (None, runtime) else _to_value(data)

    arguments: Arguments
    if isinstance(feed, Mapping):
        arguments = {name: converted(data) for name, data in feed.items()}
    else:
        arguments = [converted(data) for data in _positional(feed)]
    feeder_for(runtime).call(target, decorate(target, Attachment(observer), runtime), arguments)
