"""What `tfdbg precision` found, as data."""

import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field

from tfdbg_cli.analysis.precision.search import Trial


@dataclass(frozen=True)
class Errors:
    """The errors of the written model on some inputs."""

    count: int
    worst: float
    mean: float
    worst_input: str


@dataclass
class Outcome:
    dtype: str
    goal: float
    target: float  # what the search aimed at, which leaves the margin
    original_size: int
    is_relative: bool  # false for the user's own error
    trials: Sequence[Trial] = ()
    chosen: Trial | None = None  # the model that was written or, if the goal is not met, the one that came nearest
    keep: Sequence[str] = ()  # its nodes that could be narrow and are not
    is_met: bool = False
    output: str | None = None
    searched: Errors | None = None
    held_out: Errors | None = None
    seconds: tuple[float, float] | None = None  # of one run of the original, and of the written model
    notes: list[str] = field(default_factory=list)

    @property
    def verdict(self) -> str:
        return "met" if self.is_met else "missed"

    @property
    def error(self) -> float:
        """The worst that is known of the chosen model."""
        verified = [errors.worst for errors in (self.searched, self.held_out) if errors]
        return max(verified, default=self.chosen.error if self.chosen else math.inf)

    def to_json(self) -> dict[str, object]:
        chosen, seconds = self.chosen, self.seconds
        return {
            "verdict": self.verdict,
            "dtype": self.dtype,
            "output": self.output,
            "max_error": self.goal,
            "error": self.error,
            "scheme": chosen and chosen.scheme.name,
            "keep": list(self.keep),
            "size": chosen and chosen.size,
            "original_size": self.original_size,
            "searched": self.searched and asdict(self.searched),
            "held_out": self.held_out and asdict(self.held_out),
            "seconds": seconds and seconds[1],
            "original_seconds": seconds and seconds[0],
            "trials": [
                {
                    "scheme": trial.scheme.name,
                    "kept": len(trial.kept),
                    "size": trial.size,
                    "error": trial.error,
                    "failure": trial.failure,
                }
                for trial in self.trials
            ],
            "notes": self.notes,
        }
