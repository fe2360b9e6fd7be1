"""The inputs that a model declares, and whether a feed fits them."""

from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean, format_index
from tfdbg_cli.trace.values import Value, dtype_name

Dimension = int | str  # a size, or the name of a free one, which may be empty


@dataclass(frozen=True)
class Input:
    """One input of a model. From these, tfdbg reads feeds, fits another program's feed, and makes values up."""

    name: str
    dtype: np.dtype[np.generic] | None  # of a tensor, or of those in a sequence
    shape: tuple[Dimension, ...] | None  # None if even the number of axes is free
    _: KW_ONLY
    convert: Callable[[Value], Value] = lambda value: value  # applied to a given value before it is cast to `dtype`
    kind: str = "tensor"  # or "sequence" or "map"
    required: bool = True

    def __str__(self) -> str:
        shape = (
            "" if self.shape is None else "[" + ",".join(str(size) if size != "" else "?" for size in self.shape) + "]"
        )
        dtype = "" if self.dtype is None else "string" if self.dtype.kind == "O" else self.dtype.name
        return f"{dtype}{shape}" if self.kind == "tensor" else f"{self.kind} {dtype}{shape}".strip()

    def accepts_shape(self, shape: tuple[int, ...]) -> bool:
        if self.shape is None:
            return True
        pairs = zip(self.shape, shape, strict=False)
        return len(shape) == len(self.shape) and all(isinstance(want, str) or want == size for want, size in pairs)


def check_names(inputs: Mapping[str, Input], feed: Mapping[str, object]) -> None:
    required = ", ".join(f"{wanted.name} {wanted}" for wanted in inputs.values() if wanted.required) or "no inputs"
    for name in feed:
        if name not in inputs:
            raise BadInput(f'The model has no input "{name}".{did_you_mean(name, inputs)} It takes {required}.')
    for wanted in inputs.values():
        if wanted.required and wanted.name not in feed:
            raise BadInput(f'The feed has no "{wanted.name}". The model takes {required}.')


def check_feed(inputs: Mapping[str, Input], feed: Mapping[str, Value]) -> None:
    """Raise BadInput for a feed that ONNX Runtime refuses before it runs any node."""
    check_names(inputs, feed)
    for name, value in feed.items():
        wanted = inputs[name]
        if wanted.kind != "tensor" or wanted.dtype is None or dtype_name(value) == "none":
            continue
        same_dtype = value.dtype == wanted.dtype or (wanted.dtype.kind == "O" and value.dtype.kind in "UST")
        # ONNX Runtime accepts any shape for an input that is declared as a scalar.
        if not same_dtype or not (wanted.accepts_shape(value.shape) or wanted.shape == ()):
            found = dtype_name(value) + format_index(value.shape)
            raise BadInput(f'The feed "{name}" is {found}, but the model takes {wanted}.')
