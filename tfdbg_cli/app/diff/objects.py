"""Runs whatever Python hands to `diff` or to an assertion, on a feed in whatever form."""

import inspect
import os
import sys
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import numpy as np

from tfdbg_cli.app.diff.sides import Collector, Taken, host_of, kind_of_side, take_model, take_recording, take_script
from tfdbg_cli.app.plugins import runtime_of, runtime_of_call
from tfdbg_cli.app.targets import TargetKind
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.core.errors import BadArguments, Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, Wrapper
from tfdbg_cli.runtimes.onnx.host import Host, ReferenceHost
from tfdbg_cli.runtimes.onnx.model.source import ModelSource
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value, as_value


def is_model(target: Any) -> bool:
    """Whether it is an ONNX model, in any form."""
    target = _unwrapped(target)
    if isinstance(target, str):
        return kind_of_side(target) is TargetKind.MODEL
    return isinstance(target, bytes) or runtime_of(target) in ("onnx", "onnxruntime") or _is_proto(target)


def take(target: Any, feed: Any, other: Taken | None, cleanup: ExitStack) -> Taken:
    """`other` is the side that has already run, whose feed serves if none is given."""
    target = _unwrapped(target)
    if isinstance(target, Run):
        return Taken(f"run #{target.number}", [target])
    if is_model(target):
        return _take_model(target, feed, other)
    if isinstance(target, str):
        is_script = kind_of_side(target) is TargetKind.SCRIPT
        return take_script(target, cleanup) if is_script else take_recording(target)
    collector = Collector()
    try:
        _call(target, feed, Attachment(collector))
    except Exception:
        if not any(each.error for run in collector.runs[-1:] for each in run.executions):
            raise
    description = getattr(target, "__name__", type(target).__name__)
    if not collector.runs:
        raise Unsupported(f"{description} ran no tensor op that tfdbg can watch.")
    return Taken(description, collector.runs)


def _unwrapped(target: Any) -> Any:
    if isinstance(target, os.PathLike):
        return os.fspath(target)
    return target._target if isinstance(target, Wrapper) else target


def _is_proto(target: object) -> bool:
    return "onnx" in sys.modules and isinstance(target, sys.modules["onnx"].ModelProto)


def _take_model(target: Any, feed: Any, other: Taken | None) -> Taken:
    from tfdbg_cli.runtimes.onnx.feeds.seeded import complete_feed

    host, notices = _host(target), list[str]()
    description = target if isinstance(target, str) else type(target).__name__
    if feed is None:
        values = other.feed if other else complete_feed(host.engine.model, {}, [], notices, lambda: host)
    elif isinstance(feed, Mapping):
        values = {name: _to_value(each) for name, each in feed.items()}
    else:
        names = [name for name, each in host.engine.inputs.items() if each.required]
        if len(names) != len(_positional(feed)):
            raise BadArguments(f"{description} takes {', '.join(names) or 'no inputs'}; give a value for each.")
        values = dict(zip(names, map(_to_value, _positional(feed)), strict=True))
    return take_model(description, host, values, notices)


def _host(target: Any) -> Host:
    if isinstance(target, str | bytes) or _is_proto(target):
        return host_of(ModelSource(target.SerializeToString() if _is_proto(target) else target))
    if runtime_of(target) == "onnx":
        return ReferenceHost(lambda: target)
    from tfdbg_cli.runtimes.onnx.ort.host import OrtHost

    return OrtHost(target)


def _positional(feed: Any) -> Sequence[Any]:
    if isinstance(feed, Mapping):
        return list(feed.values())
    return () if feed is None else feed if isinstance(feed, tuple | list) else [feed]


def _to_value(data: Any) -> Value:
    if runtime_of(data) == "torch":
        from tfdbg_cli.runtimes.torch.capture.values import to_value

        return to_value(data.detach())
    return data.numpy() if runtime_of(data) == "tvm" else as_value(data)


def _call(target: Any, feed: Any, attachment: Attachment) -> None:
    runtime = runtime_of(target)
    if runtime == "tvm":
        from tfdbg_cli.runtimes import tvm_build

        names = tvm_build.parameter_names(target)
        by_name = isinstance(feed, Mapping) and set(names) == set(feed)
        values = [feed[name] for name in names] if by_name else _positional(feed)
        tvm_build.call(decorate(target, attachment), [_to_value(each) for each in values])
        return
    if not callable(target):
        raise Unsupported(
            f"This {type(target).__name__} cannot be run on a feed. Give a model, a module, a function or a recording."
        )
    runtime = runtime or runtime_of_call(target, feed)
    watched = decorate(target, attachment, runtime)
    if isinstance(feed, Mapping) and _takes_by_name(target, feed):
        watched(**{name: _argument(each, target, runtime) for name, each in feed.items()})
    else:
        watched(*(_argument(each, target, runtime) for each in _positional(feed)))


def _takes_by_name(target: Any, feed: Mapping[str, Any]) -> bool:
    try:
        signature = inspect.signature(getattr(target, "forward", target))
    except (TypeError, ValueError):
        return False
    return all(name in signature.parameters for name in feed)


def _argument(data: Any, target: Any, runtime: str) -> Any:
    """Each side gets a copy, since the first may write to its arguments. A module gets floats in its own dtype."""
    if runtime != "torch":
        return _to_value(data) if runtime_of(data) not in (None, runtime) else data
    import torch

    from tfdbg_cli.runtimes.torch.capture.values import to_native

    if isinstance(data, np.ndarray) or runtime_of(data) not in (None, runtime):
        data = to_native(_to_value(data))
    if not isinstance(data, torch.Tensor):
        return data
    weights = list(target.parameters()) if isinstance(target, torch.nn.Module) else []
    dtypes = {weight.dtype for weight in weights if weight.is_floating_point()}
    dtype = dtypes.pop() if len(dtypes) == 1 and data.is_floating_point() else data.dtype
    copy = data.detach().to(weights[0].device if weights else data.device, dtype, copy=True)
    return copy.requires_grad_(data.requires_grad)
