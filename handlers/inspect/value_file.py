"""Saves a value as a .npy or .npz file, for the flag -w."""

import zipfile
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tfdbg_cli.core.errors import BadArguments, writing
from tfdbg_cli.core.names import counted
from tfdbg_cli.handlers.inspect.numbers import is_numeric
from tfdbg_cli.trace.values import Value, in_numpy_dtype, is_sequence


def save_value(value: Value, path: Path) -> str:
    """Write a file that numpy loads without unpickling, and say what is in it."""
    items = [np.asarray(item) for item in value] if is_sequence(value) else [value]
    arrays = [_storable(item) for item in items]
    with writing(path), path.open("wb") as file:
        if is_sequence(value):
            np.savez(file, *arrays)
            return f"Saved {counted(len(arrays), 'item')} to {path}, as an .npz archive."
        np.save(file, arrays[0], allow_pickle=False)
    if is_numeric(value) and arrays[0].dtype != value.dtype:
        return f"Saved to {path} as {arrays[0].dtype}, which holds every value: .npy has no {value.dtype}."
    return f"Saved to {path}."


def save_values(values: Mapping[str, Value], path: Path) -> str:
    """Write an .npz archive that numpy loads without unpickling, and say what is in it."""
    with writing(path), zipfile.ZipFile(path, "w") as archive:  # np.savez would take a name "file" for its own argument
        for name, value in values.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, _storable(value), allow_pickle=False)
    return f"Saved {', '.join(values)} to {path}."


def _storable(value: Value) -> Value:
    if is_numeric(value):
        return in_numpy_dtype(value)
    items = value.reshape(-1).tolist()
    if not all(isinstance(item, str | bytes) for item in items):
        raise BadArguments("Only numbers and strings can be saved: anything else would need a pickle.")
    return np.array(items).reshape(value.shape)
