"""Opens a .safetensors checkpoint as a run that has no nodes, and whose results are the weights.

Nothing but the headers is read on opening. A weight is mapped each time that its value is asked for, and unmapped when
that value is dropped, so that the pages which were read do not add up.
"""

import json
import math
import mmap
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.names import first_few, natural_order
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.statistics import Statistics, measure, sample_places
from tfdbg_cli.trace.tensor_files import read_tensor_bytes, refuse_placeholder, safetensors_dtype
from tfdbg_cli.trace.values import Value, comparable, is_inexact

CHECKPOINT = Runtime("safetensors", Capability.VALUES)
_SUFFIX, _INDEX_SUFFIX = ".safetensors", ".safetensors.index.json"
_SHARD = re.compile(r"(.*)-([0-9]{1,6})-of-([0-9]{1,6})\.safetensors", re.IGNORECASE)
_PIECE = 1 << 20  # elements
_MOST_NAMED = 3


def is_checkpoint(run: Run) -> bool:
    return run.runtime.name == CHECKPOINT.name


def is_checkpoint_path(path: Path) -> bool:
    """A .safetensors file, the index of a sharded checkpoint, or a folder that holds either."""
    if path.is_dir():
        return any(_files_in(path, suffix) for suffix in (_SUFFIX, _INDEX_SUFFIX))
    return path.name.lower().endswith((_SUFFIX, _INDEX_SUFFIX))


def open_checkpoint(path: Path) -> Run:
    """Raises BadInput if a file is damaged or a shard is missing."""
    run = Run(CHECKPOINT, label="weights", number=1, watched=True, finished=True)
    shards, listed = _shards_of(path)
    held_by: dict[str, Path] = {}
    for shard in shards:
        for weight in _weights_in(shard):
            if held_by.setdefault(weight.name, shard) != shard:
                raise BadInput(
                    f'{held_by[weight.name]} and {shard} both hold "{weight.name}", so they are not the shards of one '
                    "checkpoint. Give one of the files."
                )
            run.results.append(weight)
    if absent := [name for name in listed if name not in held_by]:
        raise BadInput(f"No shard of {path} holds {first_few(absent, _MOST_NAMED)}, though its index lists them.")
    if not run.results:
        raise BadInput(f"{path} holds no tensors.")
    run.results.sort(key=lambda weight: natural_order(weight.name))
    if unread := [weight.name for weight in run.results if weight.load is None]:
        names = first_few(unread, _MOST_NAMED)
        run.missed(Unseen(names, f"tfdbg cannot read the dtype of {names}.", cut_short=True))
    if shards == [path] and (numbered := _SHARD.fullmatch(path.name)) and int(numbered[3]) > 1:
        run.missed(Unseen("the other shards", f"This is one shard of {int(numbered[3])}. Give its folder to see all."))
    return run


def pieces_of(tensor: Tensor) -> Iterator[Value]:
    """Its elements in flat order, a few megabytes at a time. Each piece of a weight has a mapping of its own."""
    for start in range(0, math.prod(tensor.shape), _PIECE):
        yield tensor.value().reshape(-1)[start : start + _PIECE]


class _Weight(Tensor):
    """Takes its statistics piece by piece, since one embedding table may be larger than the memory."""

    __slots__ = ()

    def statistics(self) -> Statistics | None:
        if self.stats is None and self.load:
            parts = [measure(piece) for piece in pieces_of(self)]
            if len(parts) > 1:
                places = sample_places(math.prod(self.shape))
                # One mapping for each element, since the system reads in many pages around each one that is touched.
                sample = np.concatenate([self.value().reshape(-1)[[place]] for place in places])
                parts = [replace(_merged(parts), sample=comparable(sample))]
            self.stats = parts[0] if parts else Statistics(0)
        return self.stats

    def is_nonfinite(self) -> bool:
        return is_inexact(self.dtype) and (stats := self.statistics()) is not None and not stats.finite


def _merged(parts: Sequence[Statistics]) -> Statistics:
    size, nan, posinf, neginf = (
        sum(getattr(part, name) for part in parts) for name in ("size", "nan", "posinf", "neginf")
    )
    firsts = (
        index * _PIECE + part.first_nonfinite for index, part in enumerate(parts) if part.first_nonfinite is not None
    )
    merged = Statistics(size, nan, posinf, neginf, first_nonfinite=next(firsts, None))
    finite: list[Any] = [part for part in parts if part.mean is not None]
    if not finite:
        return merged
    shares = [(part.size - part.nan - part.inf) / (size - nan - merged.inf) for part in finite]
    mean = sum(share * part.mean for share, part in zip(shares, finite, strict=True))
    spreads = (share**0.5 * math.hypot(part.std, part.mean - mean) for share, part in zip(shares, finite, strict=True))
    low, high = min(part.min for part in finite), max(part.max for part in finite)
    return replace(merged, min=low, max=high, mean=mean, std=math.hypot(*spreads))


def _files_in(folder: Path, suffix: str) -> list[Path]:
    found = (path for path in folder.iterdir() if path.name.lower().endswith(suffix) and not path.name.startswith("."))
    return sorted(found)


def _shards_of(path: Path) -> tuple[list[Path], Sequence[str]]:
    """The files of a checkpoint, and the names of the weights that its index promises."""
    if not path.is_dir():
        return _read_index(path) if path.name.lower().endswith(_INDEX_SUFFIX) else ([path], ())
    indexes = _files_in(path, _INDEX_SUFFIX)
    if len(indexes) > 1:
        raise BadInput(f"{path} holds several checkpoints. Give one of: {', '.join(map(str, indexes))}.")
    if indexes:
        return _read_index(indexes[0])
    shards = _files_in(path, _SUFFIX)
    for numbered in filter(None, (_SHARD.fullmatch(shard.name) for shard in shards)):
        present = sum(shard.name.startswith(f"{numbered[1]}-") for shard in shards)
        if present < int(numbered[3]):
            raise BadInput(f"{path} holds only {present} of the {int(numbered[3])} shards of {numbered[1]}.")
    return shards, ()


def _read_index(index: Path) -> tuple[list[Path], Sequence[str]]:
    try:
        shard_of = json.loads(read_tensor_bytes(index))["weight_map"]
        names = sorted({Path(name) for name in shard_of.values()})
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
        raise BadInput(f'{index} is not the index of a checkpoint: it has no readable "weight_map".') from None
    for name in names:
        if name.is_absolute() or ".." in name.parts:
            raise BadInput(f"{index} names {name}, which is outside its folder.")
        if not (index.parent / name).is_file():
            raise BadInput(f"{index} names the shard {name}, which is missing. Fetch it again.")
    return [index.parent / name for name in names], list(shard_of)


def _weights_in(shard: Path) -> Iterator[Tensor]:
    import safetensors

    try:
        with shard.open("rb") as file:
            refuse_placeholder(str(shard), file.read(64))
            # The library checks the header against the file, but does not give the offsets that a mapping needs.
            with safetensors.safe_open(shard, "numpy"):
                file.seek(0)
                header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            start = file.tell()
    except (safetensors.SafetensorError, OSError, ValueError) as error:
        raise BadInput(f"{shard} cannot be read as .safetensors: {str(error).rstrip('.')}.") from None
    header.pop("__metadata__", None)
    for name, entry in header.items():
        try:
            dtype = safetensors_dtype(entry["dtype"])
        except TypeError:  # such as 4-bit floats, of which a byte holds two
            yield _Weight(name, entry["dtype"].lower(), tuple(entry["shape"]), Role.WEIGHT)
            continue
        load = partial(_mapped, shard.absolute(), start + entry["data_offsets"][0], dtype)
        yield _Weight(name, dtype.name, tuple(entry["shape"]), Role.WEIGHT, load=load)


def _mapped(shard: Path, offset: int, dtype: np.dtype[Any], weight: Tensor) -> Value:
    size, skipped = math.prod(weight.shape), offset % mmap.ALLOCATIONGRANULARITY
    if not size:
        return np.empty(weight.shape, dtype)
    try:
        with shard.open("rb") as file:
            length = skipped + size * dtype.itemsize
            mapping = mmap.mmap(file.fileno(), length, access=mmap.ACCESS_READ, offset=offset - skipped)
    except (OSError, ValueError) as error:
        raise BadInput(f"{weight.name} can no longer be read from {shard}: {error}.") from None
    return np.frombuffer(mapping, dtype, size, skipped).reshape(weight.shape)
