"""What the search for a fault found."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Any

from tfdbg_cli.analysis.origin.causes import Cause
from tfdbg_cli.analysis.origin.elements import Kind
from tfdbg_cli.analysis.origin.walk import TaintPath
from tfdbg_cli.trace.model import Execution, Tensor


class Verdict(StrEnum):
    HEALTHY = "healthy"
    NONFINITE = "nonfinite"
    ERROR = "error"
    SAME = "same"
    DIVERGE = "diverge"


@dataclass(frozen=True)
class Origin:
    execution: Execution | None  # the op that made the fault, or the first reader of a bad weight or feed
    tensor: Tensor | None  # None if the op raised
    cause: Cause
    kind: Kind | None = None
    index: tuple[int, ...] | None = None
    path: Sequence[TaintPath] = ()  # from the origin's tensor to a result


@dataclass(frozen=True)
class Harmless:
    tensor: Tensor
    deliberate: bool


@dataclass(frozen=True)
class Finding:
    verdict: Verdict
    origins: Sequence[Origin] = ()  # earliest first
    harmless: Sequence[Harmless] = ()
    untraced: Sequence[Tensor] = ()  # bad results whose making was not seen
    ignored: Sequence[Origin] = ()
    notes: Sequence[str] = ()

    @property
    def is_fault(self) -> bool:
        return self.verdict is not Verdict.HEALTHY

    def to_json(self) -> dict[str, Any]:
        origins = [
            place_json(origin.execution, origin.tensor, origin.index) | {"cause": origin.cause.text}
            for origin in self.origins
        ]
        path = self.origins[0].path if self.origins else ()
        return {
            "verdict": self.verdict.value,
            "origin": origins[0] if origins else None,
            "chain": [place_json(step.tensor.producer, step.tensor) for step in path],
            "origins": origins,
            "harmless": [place_json(each.tensor.producer, each.tensor) for each in self.harmless],
            "notes": list(self.notes),
        }


def place_json(
    execution: Execution | None, tensor: Tensor | None, index: Sequence[int] | None = None
) -> dict[str, Any]:
    """A place in a run, as findings give it."""
    frame = execution.node.location() if execution else None
    return {
        "node": execution and execution.node.name,
        "op": execution and execution.node.op,
        "tensor": tensor and tensor.name,
        "index": None if index is None else list(index),
        "file": frame and frame.file,
        "line": frame and frame.line,
        "phase": execution and execution.node.phase.value,
        "run": execution and execution.run_number,
        "iteration": execution.iteration[-1] if execution and execution.iteration else None,
        "rank": execution and execution.rank,
    }
