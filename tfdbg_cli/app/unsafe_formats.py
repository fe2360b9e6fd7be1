"""Refuses the files whose loading can run code, and says how to load each in a script of one's own."""

import zipfile
from contextlib import suppress
from pathlib import Path

from tfdbg_cli.core.errors import BadInput

_ZIP, _PICKLE = b"PK\3\4", b"\x80"
# What torch.save wrote before it used zip files: a pickle of this number comes first.
_OLD_TORCH = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")


def refuse_if_unsafe(path: Path) -> None:
    """Raise BadInput for such a file. Only its first bytes and the names in a zip archive are read."""
    if found := _kind_and_lines(path):
        kind, module, loading = found
        raise BadInput(
            f"{path} is {kind}. Loading one can run code, so tfdbg does not open it.\n"
            "If you trust it, give tfdbg a script that loads it:\n"
            f"  import {module}\n"
            f"  {loading}"
        )


def _kind_and_lines(path: Path) -> tuple[str, str, str] | None:
    """What the file is, the module to import, and the line that loads it."""
    if path.name == "saved_model.pb" or (path / "saved_model.pb").is_file():
        folder = path if path.is_dir() else path.parent
        return "a TensorFlow SavedModel", "tensorflow as tf", f"model = tf.saved_model.load({str(folder)!r})"
    name, suffix = repr(str(path)), path.suffix.lower()
    if not path.is_file():
        return None
    if suffix in (".h5", ".hdf5"):
        if path.name.lower().endswith(".weights.h5"):
            return "a file of Keras weights", "keras", f"model.load_weights({name})  # once you have built the model"
        return "a Keras model in HDF5", "keras", f"model = keras.models.load_model({name}, compile=False)"
    if suffix == ".pt2":
        return "a program from torch.export", "torch", f"model = torch.export.load({name}).module()"
    if suffix == ".joblib":
        return "a joblib pickle", "joblib", f"model = joblib.load({name})"
    if suffix not in (".pt", ".pth", ".ckpt", ".bin", ".pkl", ".pickle"):
        return None
    with path.open("rb") as file:
        start = file.read(64)
    if suffix == ".bin" and not start.startswith((_ZIP, _PICKLE)):
        return None  # many formats use this suffix, and a model may have any name
    if suffix in (".pkl", ".pickle") and not (start.startswith(_ZIP) or _OLD_TORCH in start):
        return "a Python pickle", "pickle", f"model = pickle.load(open({name}, 'rb'))"
    with suppress(zipfile.BadZipFile), zipfile.ZipFile(path) as archive:
        if any(member.endswith("/constants.pkl") for member in archive.namelist()):
            return "a TorchScript model", "torch", f"model = torch.jit.load({name}, map_location='cpu')"
    return "a PyTorch pickle", "torch", f"loaded = torch.load({name}, map_location='cpu', weights_only=False)"
