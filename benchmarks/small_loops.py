"""What `record --light` and `check` cost on loops whose steps are tiny, where a fixed cost for each step shows most."""

import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.harness import TFDBG, Figure

_SCRIPT = str(Path(__file__).parent / "scripts" / "loops.py")
_ROUNDS = 5
_PYTORCH = {
    "mlp": ("tiny MLP step", 1.5),
    "recurrent": ("unrolled RNN step", 1.1),
    "inference": ("tiny inference", 2),
    "buffer": ("a large buffer's step", 2),
}
_OTHERS = {
    "jax-small": "small JAX step",
    "jax-tiny": "tiny JAX step",
    "keras-small": "small Keras fit",
    "keras-tiny": "tiny Keras fit",
}


def measure() -> Iterator[Figure]:
    for kind, (name, target) in _PYTORCH.items():
        plain, light, idle, check = _fastest(kind, ["plain", "light", "idle", "check"])
        yield Figure(f"{name}, record --light", light / plain, "x plain", at_most=target)
        yield Figure(f"{name}, check", check / idle, "x an idle dispatch mode", at_most=2)
        yield Figure(f"{name}, check", check / plain, "x plain")
    for kind, name in _OTHERS.items():
        plain, light = _fastest(kind, ["plain", "light"])
        yield Figure(f"{name}, record --light", light / plain, "x plain", at_most=1.3)


def _fastest(kind: str, ways: Sequence[str]) -> list[float]:
    """Each way's least CPU time for a step. They take turns, and a busy machine can only add to a time."""
    rounds = [[_seconds(kind, way) for way in ways] for _ in range(_ROUNDS)]
    return list(map(min, zip(*rounds, strict=True)))


def _seconds(kind: str, way: str) -> float:
    with tempfile.TemporaryDirectory() as folder:
        command = {
            "plain": [sys.executable, _SCRIPT, kind],
            "idle": [sys.executable, _SCRIPT, kind, "idle"],
            "light": [*TFDBG, "record", "--light", "-o", f"{folder}/job", _SCRIPT, kind],
            "check": [*TFDBG, "check", _SCRIPT, kind],
        }[way]
        return float(subprocess.run(command, capture_output=True, check=True).stdout.split()[0])
