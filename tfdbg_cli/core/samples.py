"""The rows of a step's batch, and the part that each has in a fault or a spike."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import StrEnum
from typing import Protocol

import numpy as np


class Symptom(StrEnum):
    """What the rows are ranked by."""

    NONFINITE = "nonfinite"
    LOSS = "loss"
    GRAD_NORM = "grad_norm"


@dataclass
class Sample:
    """One row of a batch."""

    row: int  # within its micro-batch
    micro_batch: int = 0  # counts the step's backward passes, from 0
    index: int | str | None = None  # its key in the loader's data set, if a loader showed it
    # For a fault, the rows that set it off share 1 equally. For a spike, this is the share of the loss or the gradient
    # norm that goes away when an ordinary row takes this one's place.
    part: float = 0.0
    estimated: bool = False  # it was tried only in a group, and has an equal share of the group's part
    nonfinite: Sequence[str] = ()  # the batch's tensors that hold a NaN or an Inf in this row


@dataclass(frozen=True)
class Ranking:
    symptom: Symptom  # the one asked for, unless the trials were non-finite
    samples: Sequence[Sample]  # largest part first
    notes: Sequence[str] = ()  # what the trials could not settle


class HeldBatch(Protocol):
    """The batch of a step that is held before its update. Neither method changes the program's state."""

    def rank(self, symptom: Symptom) -> Ranking:
        """Run the step again with some rows replaced by others, until each row's part is known."""

    def values(self) -> dict[str, np.ndarray]:
        """The batch's tensors, by name."""
