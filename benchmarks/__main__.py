"""Prints every ratio beside its target: `python -m benchmarks`, or `python -m benchmarks onnx jax` for some."""

import importlib
import os
import subprocess
import sys
from pathlib import Path

ONE_THREAD = dict.fromkeys(["OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"], "1")


def areas() -> list[str]:
    files = sorted(Path(__file__).parent.glob("[a-z]*.py"))
    return [file.stem for file in files if "\ndef measure(" in file.read_text(encoding="utf-8")]


def main(chosen: list[str]) -> int:
    if len(chosen) != 1:
        # A process for each area, so that one framework's threads and memory do not weigh on the next.
        commands = ([sys.executable, "-m", "benchmarks", area] for area in chosen or areas())
        return max(subprocess.run(command, check=False).returncode for command in commands)
    os.environ.update(ONE_THREAD)
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # an installed tfdbg has its bytecode, as its peers do
    print(f"\n### {chosen[0]}\n\n| Measure | Result | Target | |\n|---|---|---|---|", flush=True)
    for figure in importlib.import_module(f"benchmarks.{chosen[0]}").measure():
        print(figure.row(), flush=True)
    return 0


sys.exit(main(sys.argv[1:]))
