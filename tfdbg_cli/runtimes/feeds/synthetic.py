"""Makes up inputs that a model accepts, the same ones each time.

A model's declared types and shapes are not enough for that. So the names of its inputs are read as hints, and where a
dimension is free, a few sizes are tried until the model runs.
"""

import math
import re
import zlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import ArrayLike

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import did_you_mean, first_few, format_index
from tfdbg_cli.runtimes.feeds.signature import Input
from tfdbg_cli.trace.values import Value, as_value, is_inexact

MOST_ELEMENTS = 1 << 28
_MOST_TRIAL_ELEMENTS = 1 << 25
_MOST_NAMES_SHOWN = 4
_DEFAULT_TOKEN_COUNT = 32


@dataclass(frozen=True)
class _Sizes:
    """One guess at the free dimensions."""

    length: int = 16
    side: int = 224  # of an image
    samples: int = 16000  # of audio
    past: int = 4  # positions in a decoder's cache
    batch: int = 1


_GUESSES = (
    _Sizes(),
    _Sizes(length=1, samples=512),
    _Sizes(length=512, side=256, samples=1024, past=0),
    _Sizes(length=4, side=32, samples=4, past=0, batch=4),
    _Sizes(length=128, side=640, samples=256),
    _Sizes(length=1, side=1, samples=1, past=1),
)


def complete_feed(
    inputs: Mapping[str, Input],
    given: Mapping[str, Value],
    shapes: Sequence[str],
    notices: list[str],
    try_feed: Callable[[Mapping[str, Value]], object],
    limits: Mapping[str, int],
) -> dict[str, Value]:
    """The given feed, with made-up values for the inputs that it lacks.

    `try_feed` runs the model, and raises if the model does. For an input that picks rows of a stored table, `limits`
    may have the number of rows.
    """
    asked = dict(_parse_shape(text, inputs, given) for text in shapes)
    missing = [
        wanted for wanted in inputs.values() if wanted.name not in given and (wanted.required or wanted.name in asked)
    ]
    if not missing:
        return dict(given)
    known = {name: value.shape for name, value in given.items()} | asked

    def feed_for(plan: Mapping[str, tuple[int, ...]]) -> dict[str, Value]:
        return {**given, **{wanted.name: _value(wanted, plan, limits) for wanted in missing}}

    batch = next((shape[0] for shape in known.values() if len(shape) > 1), None)
    plans = [_plan(inputs, missing, known, replace(sizes, batch=batch or sizes.batch)) for sizes in _GUESSES]
    feed = feed_for(plans[0])
    others = [
        plan for position, plan in enumerate(plans) if position and plan not in plans[:position] and _is_small(plan)
    ]
    if others and not _runs(try_feed, feed):
        accepted = next((candidate for candidate in map(feed_for, others) if _runs(try_feed, candidate)), None)
        feed = accepted or feed
        if not accepted:
            notices.append("The model raised at every size of input that was tried, so the inputs may be to blame.")
    shown = first_few(
        [f"{wanted.name} {format_index(feed[wanted.name].shape)}" for wanted in missing], _MOST_NAMES_SHOWN
    )
    notices.append(f"Made up seeded inputs: {shown}. Use --feed or --shape for others.")
    return {name: feed[name] for name in inputs if name in feed}


def _is_small(plan: Mapping[str, tuple[int, ...]]) -> bool:
    return sum(map(math.prod, plan.values())) <= _MOST_TRIAL_ELEMENTS


def _runs(try_feed: Callable[[Mapping[str, Value]], object], feed: Mapping[str, Value]) -> bool:
    try:
        try_feed(feed)
    except Exception:
        return False
    return True


def _parse_shape(text: str, inputs: Mapping[str, Input], given: Mapping[str, Value]) -> tuple[str, tuple[int, ...]]:
    name, equals, sizes = text.rpartition("=")
    if not equals or not re.fullmatch(
        r"(\d{1,18}([x,]\d{1,18})*)?", sizes := sizes.strip("[]()").replace(" ", "").lower()
    ):
        raise BadInput(f'"{text}" is not a shape. Write it as --shape NAME=1x128.')
    if name not in inputs:
        raise BadInput(f'The model has no input "{name}".{did_you_mean(name, inputs)} It has: {", ".join(inputs)}.')
    shape = tuple(int(size) for size in re.findall(r"\d+", sizes))
    if name in given and given[name].shape != shape:
        raise BadInput(f'--shape {text} is not the shape of the feed "{name}". Leave out one of them.')
    if not inputs[name].accepts_shape(shape):
        raise BadInput(f'--shape {text} does not fit: the model takes "{name}" as {inputs[name]}.')
    return name, shape


def _plan(
    inputs: Mapping[str, Input], missing: Sequence[Input], known: Mapping[str, tuple[int, ...]], sizes: _Sizes
) -> dict[str, tuple[int, ...]]:
    """A shape for every input that is or will be fed."""
    bound = {
        label: size
        for name, shape in known.items()
        for label, size in zip(inputs[name].shape or (), shape, strict=False)
        if isinstance(label, str) and label
    }
    plan = dict(known)
    for wanted in missing:
        if wanted.name not in plan:
            declared = ("", "") if wanted.shape is None else wanted.shape
            plan[wanted.name] = tuple(
                label if isinstance(label, int) else bound.get(label, _free_size(wanted, declared, axis, sizes))
                for axis, label in enumerate(declared)
            )
            bound |= {
                label: size
                for label, size in zip(declared, plan[wanted.name], strict=True)
                if isinstance(label, str) and label
            }
    # A decoder's mask covers the cache and the new tokens, whatever its declaration says.
    cache = next((shape for name, shape in plan.items() if _is_cache(name) and len(shape) > 2), None)
    mask, tokens = inputs.get("attention_mask"), plan.get("input_ids") or plan.get("inputs_embeds")
    if cache and tokens and len(tokens) > 1 and mask and mask.name not in known:
        whole = (tokens[0], cache[-2] + tokens[1])
        if mask.accepts_shape(whole):
            plan[mask.name] = whole
    return plan


def _is_cache(name: str) -> bool:
    return bool(re.search("past|cache", name.lower())) and "encoder" not in name


def _free_size(wanted: Input, declared: Sequence[int | str], axis: int, sizes: _Sizes) -> int:
    label, name, rank = str(declared[axis]).lower(), wanted.name.lower(), len(declared)
    floats = wanted.dtype is not None and is_inexact(wanted.dtype.name)
    is_recurrent_state = rank == 3 and re.search("^state|^[hc]0?$", name)  # layers, batch, width
    if "batch" in label or (axis == 0 and (rank > 1 or "length" in name)) or (is_recurrent_state and axis == 1):
        return sizes.batch
    if _is_cache(name):
        return sizes.past
    has_channels_last = rank == 4 and declared[-1] in (1, 3, 4)
    if "channel" in label or (floats and rank == 4 and axis == 1 and not has_channels_last):
        return 3 if rank > 3 else 1
    if floats and rank == 4:
        return sizes.side
    if floats and rank <= 2 and re.search("audio|wav|speech|signal|sample|input_values|^input$", name):
        return sizes.samples
    return sizes.length


def _value(wanted: Input, plan: Mapping[str, tuple[int, ...]], limits: Mapping[str, int]) -> Value:
    shape, dtype = plan[wanted.name], wanted.dtype
    if dtype is None:
        raise BadInput(f'No value can be made up for "{wanted.name}", a {wanted.kind}. Run the model from a script.')
    if math.prod(max(size, 1) for size in shape) > MOST_ELEMENTS:
        raise BadInput(
            f'"{wanted.name}" would have shape {list(shape)}, past the limit of {MOST_ELEMENTS:,} elements for a '
            "made-up input. Use --feed, or a smaller --shape."
        )
    random = np.random.default_rng(zlib.crc32(wanted.name.encode()))
    content: ArrayLike
    if dtype.kind == "O":
        content = random.choice(["the", "quick", "brown", "fox"], shape)
    elif is_inexact(dtype.name):
        content = _floats(wanted.name.lower(), shape, random)
    elif dtype.kind == "b":
        content = np.array(not re.search("train|padding", wanted.name.lower()))
    else:
        content = _integers(wanted, plan, limits, random)
    value = np.broadcast_to(content, shape).astype(dtype, order="C")
    return as_value([value, value.copy()]) if wanted.kind == "sequence" else value


def _floats(name: str, shape: tuple[int, ...], random: np.random.Generator) -> ArrayLike:
    if re.search("mask|speed|temperature|scale", name):
        return 1
    # Positive and below 1, so that a log, a root or a division of an input raises no false alarm.
    return random.random(shape, np.float32) * 0.9 + 0.05


def _integers(
    wanted: Input, plan: Mapping[str, tuple[int, ...]], limits: Mapping[str, int], random: np.random.Generator
) -> ArrayLike:
    name, shape = wanted.name.lower(), plan[wanted.name]
    if "mask" in name:
        return 1
    if re.search("token_type|segment|speaker|^sid$", name):
        return 0
    if re.search("^sr$|sampl(e|ing)_rate", name):
        return 16000
    if "position" in name and shape:
        return np.arange(shape[-1]) % limits.get(wanted.name, MOST_ELEMENTS)
    if re.search(r"len(gth)?s?$", name) and len(shape) <= 1:
        return next((other[1] for other in plan.values() if len(other) > 1), _Sizes.length)
    if wanted.dtype == np.uint8:
        return random.integers(0, 256, shape, np.uint8)
    if wanted.name in limits:
        return random.integers(0, max(limits[wanted.name], 1), shape)
    return random.integers(1, _DEFAULT_TOKEN_COUNT if re.search("ids|token", name) else 2, shape)
