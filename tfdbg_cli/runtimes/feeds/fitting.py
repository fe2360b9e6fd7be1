"""Fits a feed that was made for another program to a model's inputs."""

from collections.abc import Mapping

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import format_index
from tfdbg_cli.runtimes.feeds.signature import Input, check_feed
from tfdbg_cli.trace.values import Value, dtype_name, is_inexact


def fitted_feed(
    description: str, inputs: Mapping[str, Input], feed: Mapping[str, Value], notices: list[str]
) -> dict[str, Value]:
    """The other side's feed under this model's names and dtypes."""
    fitted = {name: value for name, value in feed.items() if name in inputs}
    spare = {name: value for name, value in feed.items() if name not in inputs}
    for wanted in inputs.values():
        if not wanted.required or wanted.name in fitted:
            continue
        floats = wanted.dtype is not None and is_inexact(wanted.dtype.name)
        fits = (
            name
            for name, value in spare.items()
            if is_inexact(dtype_name(wanted.convert(value))) == floats and _arranged(value, wanted) is not None
        )
        if (name := next(fits, None)) is None:
            given = ", ".join(f"{name} {value.dtype}{format_index(value.shape)}" for name, value in feed.items())
            raise BadInput(
                f'{description} takes "{wanted.name}" {wanted}, and nothing in the feed fits: it has '
                f"{given or 'no tensors'}. Give the inputs with --feed."
            )
        fitted[wanted.name] = spare.pop(name)
        if len(inputs) > 1:
            notices.append(f"Fed {name} to {wanted.name}, by their order.")
    for name, value in fitted.items():
        wanted = inputs[name]
        value = wanted.convert(value)
        arranged = _arranged(value, wanted)
        if arranged is not None and arranged is not value:
            notices.append(f"Transposed {name} to {format_index(arranged.shape)}.")
            value = np.ascontiguousarray(arranged)
        recast = wanted.kind == "tensor" and wanted.dtype is not None and value.dtype.kind not in "OUS"
        fitted[name] = value.astype(wanted.dtype, copy=False) if recast else value
    check_feed(inputs, fitted)
    return fitted


def _arranged(value: Value, wanted: Input) -> Value | None:
    """The value as it is, or with its channels moved first or last, whichever the input takes. None if neither."""
    if wanted.kind != "tensor" or wanted.accepts_shape(value.shape):
        return value
    moved = [np.moveaxis(value, 1, -1), np.moveaxis(value, -1, 1)] if value.ndim > 2 else []
    return next((candidate for candidate in moved if wanted.accepts_shape(candidate.shape)), None)
