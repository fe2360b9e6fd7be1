"""Lines targets up with tokens in a model that is called once for each position, and has a loss for each."""

from collections import defaultdict
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from tfdbg_cli.analysis.audit.flow.calls import call_site
from tfdbg_cli.analysis.audit.flow.graph import size_of
from tfdbg_cli.analysis.audit.probes.anatomy import Anatomy, Comparison, is_integer
from tfdbg_cli.analysis.audit.probes.replay import real_value
from tfdbg_cli.analysis.audit.probes.tokens import FEWEST_KINDS, FEWEST_MATCHES
from tfdbg_cli.trace.model import Execution

_FEWEST_POSITIONS, _MOST_POSITIONS = 3, 16


@dataclass(frozen=True)
class Unshifted:
    loss: Execution
    matches: int


def unshifted_loss(anatomy: Anatomy) -> Unshifted | None:
    """A loss whose target, at every position, is the token that the model has only just been given.

    It needs no replay: the data flow shows which tokens each prediction has read.
    """
    by_call: defaultdict[object, list[Comparison]] = defaultdict(list)
    for comparison in anatomy.comparisons:
        if comparison.class_axis is not None and is_integer(comparison.target):
            by_call[call_site(comparison.execution)].append(comparison)
    for comparisons in by_call.values():
        if len(comparisons) >= _FEWEST_POSITIONS and (count := _count_copies(anatomy, comparisons[:_MOST_POSITIONS])):
            return Unshifted(comparisons[0].execution, count)
    return None


def _count_copies(anatomy: Anatomy, comparisons: list[Comparison]) -> int:
    """The number of targets, if each is a token that its prediction is the first to read. Otherwise 0."""
    forward, tokens = anatomy.forward, set(filter(is_integer, anatomy.entries))
    read_before = tokens & forward.upstream([comparisons[0].prediction])
    targets = []
    for comparison in comparisons[1:]:
        read = tokens & forward.upstream([comparison.prediction])
        new = [token for token in read - read_before if size_of(token) == size_of(comparison.target)]
        if not (read_before and read_before < read and new):  # the positions are separate samples, or no tokens are fed
            return 0
        targets.append(real_value(forward, comparison.target).ravel())
        if not any(np.array_equal(real_value(forward, token).ravel(), targets[-1]) for token in new):
            return 0
        read_before = read
    # A run of one token fits any shift.
    changed = np.concatenate([after[after != before] for before, after in pairwise(targets)])
    return len(changed) if len(changed) >= FEWEST_MATCHES and len(np.unique(changed)) >= FEWEST_KINDS else 0
