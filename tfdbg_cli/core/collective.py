"""The collective that a rank waits in, as a runtime reports it."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Collective:
    """A call that cannot return until other ranks make theirs."""

    name: str  # such as "all_reduce"
    members: tuple[int, ...] = ()  # the ranks that take part; empty if all do
    group: str = ""  # the process group's name, which is the same on each member
    sequence: int | None = None  # which of the group's collectives it is, where the framework counts them
    operands: str = ""  # such as "Float[4,8]", where every member must give the same
    repeats: int = 0  # how many of the rank's recent collectives had this name and these operands
