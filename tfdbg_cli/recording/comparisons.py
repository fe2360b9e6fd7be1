"""Keeps a comparison in a recording, so that the recording opens as one.

The file names the two runs and the tolerance. The reader compares them again, since pairs and regions are made of
the runs' own tensors.
"""

import json
from collections.abc import Sequence
from dataclasses import asdict, dataclass

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.folder import open_folder, reason
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.runs import find_run
from tfdbg_cli.trace.run import Run

_FILE = "comparison.json"


@dataclass(frozen=True)
class SavedSide:
    description: str
    number: int
    rank: int | None
    is_apart: bool  # its run is in `side_location`, and not among the recording's own runs


@dataclass(frozen=True)
class SavedComparison:
    sides: list[SavedSide]  # A, then B
    rtol: float | None
    atol: float | None
    verdict: str
    node: str | None  # the one that was blamed
    unseen: list[Unseen]


def side_location(location: str, label: str) -> str:
    return open_folder(location).child(f"side-{label}").location


def write_comparison(location: str, comparison: SavedComparison) -> None:
    try:
        open_folder(location).write(_FILE, json.dumps(asdict(comparison), indent=1).encode())
    except OSError as error:
        raise BadInput(f"Saving to {location} stopped at the comparison: {reason(error)}.") from None


def read_comparison(location: str, runs: Sequence[Run]) -> tuple[SavedComparison, list[Run]] | None:
    """The comparison and its two runs, or None if the recording has none. `runs` are the recording's own."""
    folder = open_folder(location)
    try:
        fields = json.loads(folder.read(_FILE))
        sides = [SavedSide(**side) for side in fields.pop("sides")]
        saved = SavedComparison(sides, unseen=[Unseen(**part) for part in fields.pop("unseen")], **fields)
        found = []
        for label, side in zip("AB", sides, strict=True):
            searched = open_recording(side_location(location, label)).runs if side.is_apart else runs
            found.append(find_run(searched, side.number, side.rank))
    except (FileNotFoundError, NotADirectoryError):
        return None
    except (OSError, ValueError, TypeError, KeyError, AttributeError) as error:
        raise layout.Damaged(folder, _FILE, f"cannot be read ({reason(error)})") from None
    if None in found:
        raise layout.Damaged(folder, _FILE, "names a run that is not there")
    return saved, [run for run in found if run]
