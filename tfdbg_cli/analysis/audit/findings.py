"""What a rule reports. It is plain data that holds no run, so it can outlive the run and travel between ranks."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from tfdbg_cli.analysis.findings import PlaceJson, place_json
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.source import Frame, is_user_file, user_frame


@dataclass(frozen=True)
class Place:
    """A line of the program, and the op that ran there if there is one."""

    where: PlaceJson
    label: str = ""  # what happens there, such as "the optimizer is made"
    callers: tuple[tuple[str, int], ...] = ()  # the user's files and lines that led there, any of which can ignore it

    @classmethod
    def of(cls, execution: Execution, label: str = "", tensor: Tensor | None = None) -> "Place":
        """Where an op ran. The tensor to show is its first output, unless another is given."""
        shown = tensor or next(iter(execution.outputs), None)
        where, frames = place_json(execution, shown), execution.node.frames()
        if layer := layer_of(execution):
            frames = [*frames, layer]
            where["file"], where["line"] = layer.file, layer.line
        return cls(where, label, _user_lines(frames))

    @classmethod
    def at(cls, frames: Sequence[Frame], label: str = "") -> "Place":
        """The user's innermost line in a stack, given outermost first, for something that is no op."""
        where = place_json(None, None)
        if frame := user_frame(frames):
            where["file"], where["line"] = frame.file, frame.line
        return cls(where, label, _user_lines(frames))

    @property
    def line(self) -> tuple[str | None, int | None]:
        return self.where["file"], self.where["line"]


@dataclass(frozen=True)
class AuditFinding:
    """One mistake that a rule has proved or, if it is a note, one that is only likely. A note never fails an audit."""

    rule: str
    message: str  # the fault, in one plain sentence
    evidence: str  # what was seen that proves it, in whole sentences with the numbers
    fix: str
    places: Sequence[Place] = ()  # the best place to edit comes first
    is_note: bool = False
    subjects: Sequence[str] = ()  # the names of the weights that it is about, if any; see `Rule.explains`

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> "AuditFinding":
        """The reverse of `dataclasses.asdict`, after a trip through JSON."""
        places = [
            Place(place["where"], place["label"], tuple(map(tuple, place["callers"]))) for place in fields["places"]
        ]
        return replace(cls(**fields), places=places)

    @property
    def identity(self) -> tuple[object, ...]:
        """Equal for two reports of one mistake, as from two steps or two ranks."""
        return self.rule, self.is_note, self.places[0].line if self.places else self.message


def layer_of(execution: Execution) -> Frame | None:
    """The line that made an op's layer, where the op's own stack shows only the call of a trainer."""
    call = getattr(execution.node.stack, "call", None)
    return user_frame(call.layer_made_at.frames()) if call and call.layer_made_at else None


def _user_lines(frames: Sequence[Frame]) -> tuple[tuple[str, int], ...]:
    return tuple((frame.file, frame.line) for frame in frames if is_user_file(frame.file))
