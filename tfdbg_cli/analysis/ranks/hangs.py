"""Says why ranks wait in a collective.

Two things prove that it can never complete: ranks have made different calls, or a rank has ended without making it. A
rank that is still running may only be slow, however long the wait, so it is named as late and not as the cause.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace

from tfdbg_cli.analysis.findings import Cause, CauseCode, Finding, FindingJson, Verdict, origin_json, place_json
from tfdbg_cli.core.collective import Collective
from tfdbg_cli.core.names import first_few
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.rank_state import STALL_SECONDS, Activity, RankState

_MOST_RANKS_NAMED = 6
_COUNTERPARTS = {"send": "recv", "recv": "send"}
_SAME_CALLS = "make every rank call the same collectives, in the same order and with the same shapes"


class HangJson(FindingJson):
    proved: bool


@dataclass(frozen=True, kw_only=True)
class HangFinding(Finding):
    culprits: Sequence[RankState]  # the ranks that went another way or are late, the likeliest first
    cause: Cause
    is_proved: bool  # false if the collective may yet complete
    states: Sequence[RankState]  # of every rank that reported

    def to_json(self) -> FindingJson:
        origins = []
        for culprit in self.culprits:
            place = place_json(None, None)
            place["rank"], place["step"] = culprit.rank, culprit.step
            place["op"] = culprit.collective.name if culprit.collective else None
            if culprit.frame:
                place["file"], place["line"] = culprit.frame.file, culprit.frame.line
            origins.append(origin_json(place, self.cause))
        answer: HangJson = {**super().to_json(), "origin": origins[0], "origins": origins, "proved": self.is_proved}
        return answer


def find_hang(states: Sequence[RankState]) -> HangFinding | None:
    """None if no rank has waited for long, or if what it waits for is paused, has crashed or did not report."""
    active = [state for state in states if state.activity is not Activity.PAUSED]
    waiting = {state.rank: (state, state.collective) for state in active if state.collective}
    if not any(state.stalled >= STALL_SECONDS or state.activity is Activity.FAILED for state, _ in waiting.values()):
        return None
    known = {state.rank: state for state in states}
    blamed = _mismatch(waiting.values()) or _absence(known, waiting)
    if blamed is None:
        return None
    culprits, cause, is_proved = blamed
    notes = [
        f"Rank {culprit.rank} has not reported for {culprit.silent:.0f} s, so this is its last known state. Native "
        "code may hold its GIL, or the process may be stopped or gone."
        for culprit in culprits[:_MOST_RANKS_NAMED]
        if culprit.silent
    ]
    finding = HangFinding(Verdict.HANG, notes=notes, culprits=culprits, cause=cause, is_proved=is_proved, states=states)
    if missing := unreported(states):
        part = Unseen(ranks_named(missing), f"No report has come from {ranks_named(missing)}.")
        return replace(finding, unseen=[part], notes=[*notes, part.reason])
    return finding


def unreported(states: Sequence[RankState]) -> list[int]:
    """The ranks of the job that have no state."""
    size = min(max((state.world_size for state in states), default=0), 1 << 20)  # a file may claim any size
    return sorted(set(range(size)) - {state.rank for state in states})


def ranks_named(ranks: Iterable[int]) -> str:
    """`rank 2`, or `ranks 0, 1, 3`."""
    numbers = [str(rank) for rank in sorted(ranks)]
    return f"{'ranks' if len(numbers) > 1 else 'rank'} {first_few(numbers, _MOST_RANKS_NAMED)}"


_Wait = tuple[RankState, Collective]
_Blame = tuple[list[RankState], Cause, bool]  # the last says whether it is proved


def _grouped(waits: Iterable[_Wait], key: Callable[[Collective], Hashable]) -> list[list[_Wait]]:
    """The smallest group first. Of two that are as large, the one whose call is new to its ranks comes first."""
    groups = defaultdict(list)
    for wait in waits:
        groups[key(wait[1])].append(wait)
    return sorted(groups.values(), key=lambda group: (len(group), group[0][1].repeats))


def _mismatch(waits: Iterable[_Wait]) -> _Blame | None:
    """Ranks that are at the same turn in one group, with different calls."""
    counted = [wait for wait in waits if wait[1].sequence is not None]
    for turn in _grouped(counted, lambda call: (call.group, call.sequence)):
        sides = _grouped(turn, lambda call: (call.name, call.operands))
        if len(sides) > 1:
            return _odd_side(sides)
    return None


def _odd_side(sides: list[list[_Wait]]) -> _Blame:
    def told(side: list[_Wait]) -> str:
        call = side[0][1]
        group = f" in group {call.group}" if len({other[0][1].group for other in sides} - {""}) > 1 else ""
        operands = f" on {call.operands}" if call.operands else ""
        return f"{ranks_named(state.rank for state, _ in side)} called {call.name}{operands}{group}"

    text = f"{first_few(list(map(told, sides[:-1])), 3)}, while {told(sides[-1])}"
    is_tie = len(sides[-1]) == len(sides[-2])
    if is_tie:
        text += ". Neither side has more ranks, so either may be the one that is wrong"
    culprits = [state for side in (sides if is_tie else sides[:-1]) for state, _ in side]
    return culprits, Cause(CauseCode.MISMATCHED_COLLECTIVE, text, _SAME_CALLS), True


def _absence(known: dict[int, RankState], waiting: dict[int, _Wait]) -> _Blame | None:
    """Ranks that others wait for, and that wait for nobody. If there are none, ranks that wait for each other."""
    everyone = {*known, *unreported(list(known.values()))}
    parties = _grouped(waiting.values(), lambda call: (call.group, call.sequence, call.name, call.members))
    lacking = [(party, _absent_from(party, everyone, waiting)) for party in parties]
    awaited = {rank for _, absent in lacking for rank in absent}
    if not awaited - waiting.keys():
        in_cycle = [party for party, absent in lacking if absent and any(state.rank in awaited for state, _ in party)]
        return _odd_side(in_cycle) if len(in_cycle) > 1 else None
    culprits = [known[rank] for rank in sorted(awaited - waiting.keys()) if rank in known]
    if not culprits or any(_is_excused(culprit, waiting.values()) for culprit in culprits):
        return None
    numbers = {culprit.rank for culprit in culprits}
    party = next(party for party, absent in reversed(lacking) if absent & numbers)
    victims, call = [state for state, _ in party], party[0][1]
    waited = f"{ranks_named(state.rank for state in victims)} waited in {call.name}"
    if (seconds := int(max(state.stalled for state in victims))) >= STALL_SECONDS:
        waited += f" for at least {seconds:,} s"
    ended = [culprit for culprit in culprits if culprit.activity is Activity.ENDED]
    # Ranks that have all reached the same line, or the end, agree with each other. The few that wait are the odd ones.
    places = {(culprit.frame.file, culprit.frame.line) for culprit in culprits if culprit.frame}
    if ended:
        text = f"{waited}, and {ranks_named(state.rank for state in ended)} ended without calling it"
        if len(culprits) > len(waiting) and ended == culprits:
            return victims, Cause(CauseCode.EXTRA_COLLECTIVE, text, "call it on every rank, or on none"), True
        return ended, Cause(CauseCode.MISSED_COLLECTIVE, text, "give every rank the same number of batches"), True
    text = f"{waited}, and {ranks_named(numbers)} had not called it yet"
    if len(culprits) > len(waiting) and len(places) == 1:
        text += f". They are all at {':'.join(map(str, places.pop()))}, and may only be slow"
        advice = "if they will never call it, call it on every rank or on none"
        return victims, Cause(CauseCode.EXTRA_COLLECTIVE, text, advice), False
    text += f". {'They' if len(culprits) > 1 else 'It'} may be stuck, or only slow"
    return culprits, Cause(CauseCode.MISSED_COLLECTIVE, text, "see whether that line should take so long"), False


def _absent_from(party: list[_Wait], everyone: set[int], waiting: dict[int, _Wait]) -> set[int]:
    """The members of a collective that have not got to it."""
    call = party[0][1]

    def has_arrived(rank: int) -> bool:
        if rank not in waiting:
            return False
        other = waiting[rank][1]
        if call.sequence is not None and other.sequence is not None:
            return other.group == call.group and other.sequence >= call.sequence
        return other.name == _COUNTERPARTS.get(call.name, call.name)

    present = {state.rank for state, _ in party}
    return {rank for rank in set(call.members or everyone) - present if not has_arrived(rank)}


def _is_excused(culprit: RankState, waits: Iterable[_Wait]) -> bool:
    """Whether tfdbg holds the rank, or it crashed before the others gave up. Its crash is then the finding."""
    if culprit.activity is Activity.FAILED:
        return not any(state.activity is Activity.FAILED and state.time < culprit.time for state, _ in waits)
    return culprit.activity is Activity.PAUSED
