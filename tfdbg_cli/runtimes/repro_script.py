"""Writes a short script that repeats one op, and runs it."""

import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from tfdbg_cli.trace.run import Reproduction
from tfdbg_cli.trace.values import Value, in_numpy_dtype

_TIMEOUT_SECONDS = 300


def write_and_run(folder: Path, source: str, inputs: Mapping[str, Value], fault_text: str) -> Reproduction:
    """Write `repro.py` and the `inputs.npz` that it reads, and run it.

    The fault counts as shown if the script fails and prints `fault_text`. The caller must put names and messages from
    the model into `source` through repr() only, so that they cannot become code.
    """
    np.savez(
        folder / "inputs.npz", allow_pickle=False, **{name: in_numpy_dtype(value) for name, value in inputs.items()}
    )
    script = folder / "repro.py"
    script.write_text(source, encoding="utf-8")
    done = subprocess.run(
        [sys.executable, script.name], cwd=folder, capture_output=True, text=True, timeout=_TIMEOUT_SECONDS, check=False
    )
    lines = (done.stdout if done.returncode == 0 else done.stdout + done.stderr).strip().splitlines()
    shown = [line for line in lines if fault_text in line]
    outcome = (shown or lines or ["no output"])[-1]
    return Reproduction(sorted(folder.iterdir()), f"python {script}", done.returncode != 0 and bool(shown), outcome)
