"""What a runtime reports of its ranks: the collective that one waits in, and the store that they share."""

from dataclasses import dataclass
from typing import Protocol


@dataclass(frozen=True)
class Collective:
    """A call that cannot return until other ranks make theirs."""

    name: str  # such as "all_reduce"
    members: tuple[int, ...] = ()  # the ranks that take part; empty if all do
    group: str = ""  # the process group's name, which is the same on each member
    sequence: int | None = None  # which of the group's collectives it is, where the framework counts them
    operands: str = ""  # such as "Float[4,8]", where every member must give the same
    repeats: int = 0  # how many of the rank's recent collectives had this name and these operands


class Store(Protocol):
    """A key-value store that all the ranks of a job can reach. A call may raise or block if its machine has gone."""

    rank: int
    world_size: int

    def set(self, key: str, value: str) -> None: ...

    def append(self, key: str, value: str) -> None: ...

    def add(self, key: str, amount: int) -> int:
        """Add to a counter that starts at 0, in one atomic step, and return its new value."""

    def get_many(self, keys: list[str]) -> list[bytes]:
        """Every key must have been set."""
