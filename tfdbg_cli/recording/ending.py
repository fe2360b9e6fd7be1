"""How a recorded job ended, and what its recording therefore cannot vouch for."""

from collections.abc import Iterator, Sequence

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.decoding import decode_unseen
from tfdbg_cli.recording.reader import RankReader

_MOST_RANKS_NAMED = 4


def crash_of(readers: Sequence[RankReader]) -> str | None:
    """The exception or the exit status that the job failed with, on the first rank that did."""
    for reader in readers:
        try:
            ending = reader.ending
        except BadInput:  # `unseen_by` reports it
            continue
        if ending and (ending.status or ending.HasField("error")):
            rank = "" if reader.rank is None else f" (on rank {reader.rank})"
            return (ending.error or f"exit status {ending.status}") + rank
    return None


def unseen_by(readers: Sequence[RankReader]) -> list[Unseen]:
    """What the recording lacks. A part that several ranks lack is given once, with their numbers."""
    ranks_lacking: dict[Unseen, list[int | None]] = {}
    for reader in readers:
        try:
            lacking = list(_unseen_by_rank(reader))
        except BadInput as error:
            lacking = [Unseen("how the job ended", str(error), cut_short=True)]
        for unseen in lacking:
            ranks_lacking.setdefault(unseen, []).append(reader.rank)
    return [
        unseen if len(ranks) == len(readers) else Unseen(unseen.part, _on(ranks) + unseen.reason, unseen.cut_short)
        for unseen, ranks in ranks_lacking.items()
    ]


def _on(ranks: Sequence[int | None]) -> str:
    others = len(ranks) - _MOST_RANKS_NAMED
    named = ", ".join(map(str, ranks[:_MOST_RANKS_NAMED])) + (f" and {others:,} more" if others > 0 else "")
    return f"{'Ranks' if len(ranks) > 1 else 'Rank'} {named}: "


def _unseen_by_rank(reader: RankReader) -> Iterator[Unseen]:
    ending = reader.ending
    if ending:
        yield from map(decode_unseen, ending.unseen)
        faults = [ending.first_fault] if ending.HasField("first_fault") else []
    elif reader.names and reader.header.writes_ending:
        yield Unseen("the end of the job", "The job was killed, or is still running.", cut_short=True)
        faults = []
    else:
        # With no ending to say so, a missing fault shows only by the evidence that it left behind.
        faults = layout.runs_with_evidence(reader.names)
    for number in faults:
        if number not in reader.files:
            name = layout.run_file(number, is_fault=True).name
            yield Unseen(f"run #{number}", f"Run #{number} went wrong, but {name} is missing.", cut_short=True)
