"""Finds where one run of a script ends and the next begins, so that the k-th training step is run k.

A run ends only when something shows that the next has begun: until then, more of the step may be to come.
"""

from collections.abc import Callable, Hashable
from enum import Enum, auto

from tfdbg_cli.runtimes.eager.builder import LONGEST_IMPLICIT_RUN

_LONGEST_STEP = 10 * LONGEST_IMPLICIT_RUN  # ops, after which a step ends at the next turn of its loop


class Stage(Enum):
    OPENING = auto()  # nothing yet but ops outside any module
    FORWARD = auto()  # a module has returned something that can be differentiated
    RESTING = auto()  # a module has returned something that cannot
    BACKWARD = auto()
    UPDATED = auto()


class Steps:
    """Says whether an event belongs to the next run. A site is a place in the program."""

    def __init__(self, is_accumulating: Callable[[], bool]) -> None:
        self._is_accumulating = is_accumulating
        self.trains = False  # whether the program has made an optimizer or called backward
        self.renew()

    def renew(self) -> None:
        self.stage = Stage.OPENING
        self.ops = self.free_ops = 0
        self.read_out = False  # whether Python has looked at a value since the last module call
        self._opening_sites: set[Hashable] = set()
        self._module_sites: dict[int, set[Hashable]] = {}

    def ends_at_op(self, site: Hashable, continues: bool) -> bool:
        """For an op outside any module. It `continues` if it works on what this run made, or updates in place."""
        stage = self.stage
        if self.free_ops >= (LONGEST_IMPLICIT_RUN if stage is not Stage.FORWARD else _LONGEST_STEP):
            return stage is not Stage.BACKWARD or self.free_ops >= _LONGEST_STEP
        if stage is Stage.OPENING:
            return False
        if site not in self._opening_sites:
            # In training, a call without gradients may yet turn out to open a step.
            return not continues and (stage is Stage.UPDATED or (stage is Stage.RESTING and not self.trains))
        # The loop has come round. With no backward pass, it may be a loop over time, or a step was skipped.
        if stage is Stage.FORWARD:
            return self.read_out
        return stage is not Stage.BACKWARD or not self._goes_on()

    def saw_op(self, site: Hashable) -> None:
        self.free_ops += 1
        if self.stage is Stage.OPENING:
            self._opening_sites.add(site)

    def ends_at_module(self, module: int, site: Hashable, takes_graph: bool, records_graph: bool) -> bool:
        """For an outermost call. It `takes_graph` if an argument is the result of differentiable ops."""
        stage, earlier_sites = self.stage, self._module_sites.get(module)
        if stage is Stage.FORWARD:
            if earlier_sites is None:
                return not (self.trains or takes_graph)
            if takes_graph:
                return self.ops >= _LONGEST_STEP
            return site in earlier_sites or self.read_out or not self.trains
        if stage is Stage.RESTING:
            # A teacher or a frozen encoder runs before the model that learns from it.
            return not (self.trains and records_graph and earlier_sites is None)
        if stage is Stage.BACKWARD:
            return not records_graph or (site in (earlier_sites or ()) and not self._goes_on())
        return stage is Stage.UPDATED

    def saw_module(self, module: int, site: Hashable) -> None:
        self._module_sites.setdefault(module, set()).add(site)
        self.read_out = False
        if self.stage is Stage.BACKWARD:
            self.stage = Stage.FORWARD
            self._module_sites = {module: {site}}

    def module_returned(self, differentiable: bool) -> None:
        if differentiable:
            self.stage = Stage.FORWARD
        elif self.stage is Stage.OPENING:
            self.stage = Stage.RESTING

    def _goes_on(self) -> bool:
        return self.ops < _LONGEST_STEP and self._is_accumulating()
