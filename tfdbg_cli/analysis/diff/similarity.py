"""Finds tensors that hold nearly the same numbers, from a sample of each."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from tfdbg_cli.analysis.diff.layout import Layout, is_numeric, size_of
from tfdbg_cli.analysis.diff.metrics import MASK_LEVEL
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.statistics import sample_places
from tfdbg_cli.trace.values import Value, widened

EXACT = 1e-4  # below this distance, two tensors count as equal
NEAR = 0.5  # above this one, they count as unrelated
UNKNOWN = 1.0  # the distance when there is no sample
_FEWEST_ELEMENTS = 4  # smaller tensors are too often equal by chance
_WINDOW = 512  # a tensor is looked for among this many of its size, on either side of its own place in the run
_MOST_LAYOUTS = 24
_MOST_AXES = 6
_BLOCKS = (8, 16)
_MOST_SHORTLISTED = 4
_LEAST_CORRELATION = 0.9


class SimilarityIndex:
    """For each subject tensor, the reference tensors of its size with the nearest values.

    A distance is the relative error between two tensors' samples, which are taken at the same flat positions.
    """

    def __init__(self, subjects: Sequence[Tensor], references: Sequence[Tensor]) -> None:
        self._samples: dict[Tensor, Value | None] = {}
        self._nearest: dict[Tensor, list[tuple[float, Tensor]]] = {}
        self._least: dict[Tensor, float] = {}
        self._references = self._by_size(references)
        for size, group in self._by_size(subjects).items():
            if others := self._references.get(size):
                self._measure(group, others)

    def _by_size(self, tensors: Iterable[Tensor]) -> dict[int, list[Tensor]]:
        groups = defaultdict(list)
        for tensor in tensors:
            if size_of(tensor) >= _FEWEST_ELEMENTS and (sample := self.sample(tensor)) is not None and np.ptp(sample):
                groups[size_of(tensor)].append(tensor)
        return groups

    def _measure(self, group: Sequence[Tensor], others: Sequence[Tensor]) -> None:
        ours, theirs = self._stacked(group), self._stacked(others)
        least = np.full(len(others), np.inf)
        for start in range(0, len(group), _WINDOW):
            centre = start * len(others) // len(group)
            low, high = max(centre - _WINDOW, 0), centre + 2 * _WINDOW
            distances = _distances(ours[start : start + _WINDOW], theirs[low:high])
            least[low:high] = np.minimum(least[low:high], distances.min(axis=0))
            # Distances too small to tell apart are a tie, which the earlier tensor wins.
            orders = np.argsort(np.maximum(distances, 1e-7), axis=1, kind="stable")[:, :8]
            for tensor, row, order in zip(group[start:], distances, orders.tolist(), strict=False):
                self._nearest[tensor] = [(row[place], others[low + place]) for place in order if row[place] < NEAR]
        self._least.update(zip(others, least.tolist(), strict=True))

    def _stacked(self, tensors: Iterable[Tensor]) -> Value:
        return np.array([self._samples[tensor] for tensor in tensors])

    def sample(self, tensor: Tensor) -> Value | None:
        if tensor not in self._samples:
            value = tensor.value_or_none() if is_numeric(tensor) else None
            kept = tensor.stats.sample if tensor.stats and is_numeric(tensor) else None
            self._samples[tensor] = _sample(value) if value is not None else None if kept is None else _cleaned(kept)
        return self._samples[tensor]

    def distance(self, subject: Tensor, reference: Tensor) -> float:
        ours, theirs = self.sample(subject), self.sample(reference)
        if size_of(subject) != size_of(reference):
            return math.inf
        return UNKNOWN if ours is None or theirs is None else _distance(ours, theirs)

    def nearest(self, subject: Tensor) -> Sequence[tuple[float, Tensor]]:
        return self._nearest.get(subject, ())

    def is_claimed(self, reference: Tensor, distance: float, margin: float) -> bool:
        """Whether some subject tensor is over `margin` times nearer to `reference` than `distance`."""
        least = self._least.get(reference, math.inf)
        return least < NEAR and distance > max(least * margin, EXACT)

    def transposed(self, subject: Tensor, taken: set[Tensor]) -> tuple[Tensor, Layout] | None:
        """A free tensor that holds the subject's numbers with its axes in another order."""
        ours = self.sample(subject)
        if ours is None or ours.size < _FEWEST_ELEMENTS or not np.ptp(ours):
            return None
        sizes = sorted(size for size in subject.shape if size > 1)
        free = [other for other in self._references.get(size_of(subject), ()) if other not in taken][:_WINDOW]
        free = [other for other in free if len(sizes) > 1 and sorted(size for size in other.shape if size > 1) == sizes]
        if not free:
            return None
        # Transposing does not change the sorted values, so those show which few tensors are worth trying.
        spread = _distances(np.sort(ours)[None], np.sort(self._stacked(free), axis=1))[0]
        found = [
            (other, best_layout(subject, other)) for other in (free[at] for at in spread.argsort()[:_MOST_SHORTLISTED])
        ]
        reference, (distance, layout) = min(found, key=lambda entry: entry[1][0])
        fits = layout.axes and distance < NEAR and not self.is_claimed(reference, distance, 1)
        return (reference, layout) if fits else None

    def dequantised(self, subject: Tensor, taken: set[Tensor]) -> tuple[Tensor, Layout] | None:
        """A free tensor that is a linear function of the subject's integers. The fit gives the scale and zero point."""
        ours = self.sample(subject)
        free = [other for other in self._references.get(size_of(subject), ()) if other not in taken][:_WINDOW]
        if ours is None or not (free and np.ptp(ours)):
            return None
        theirs = self._stacked(free)
        correlations = 1 - _distances(_standardised(ours[None]), _standardised(theirs))[0] ** 2 / 2
        best = int(correlations.argmax())
        if correlations[best] < _LEAST_CORRELATION:
            return None
        inside = (ours > ours.min()) & (ours < ours.max())  # the ends may have been clipped
        fitted = inside if len(np.unique(ours[inside])) > 2 else slice(None)
        scale, offset = np.polyfit(ours[fitted], theirs[best][fitted], 1)
        return (free[best], Layout(scale=float(scale), zero=float(-offset / scale))) if scale > 0 else None


def best_layout(subject: Tensor, reference: Tensor, transposed: bool = True) -> tuple[float, Layout]:
    """The least distance between two tensors of one size, and its layout. Flat order wins unless it is far worse."""
    layouts = [*_blockings(subject, reference), *(_transpositions(subject, reference) if transposed else ())]
    if not (layouts and is_numeric(subject) and is_numeric(reference)):
        return UNKNOWN, Layout()
    ours, theirs = subject.value_or_none(), reference.value_or_none()
    if ours is None or theirs is None:
        return UNKNOWN, Layout()
    sample = _sample(ours)
    best = _distance(sample, _sample(theirs)), Layout()
    if best[0] <= EXACT:
        return best
    for layout in layouts:
        distance = _distance(sample, _sample(layout.transposed(theirs)))
        if distance < min(best[0] / 2, NEAR):
            best = distance, layout
    return best


def _blockings(subject: Tensor, reference: Tensor) -> list[Layout]:
    is_image = len(subject.shape) == 4 and subject.shape == reference.shape
    return [Layout((0, 1, 3, 4, 2), block=block) for block in _BLOCKS if is_image and subject.shape[1] % block == 0]


def _transpositions(subject: Tensor, reference: Tensor) -> list[Layout]:
    wanted, shape = [size for size in subject.shape if size > 1], reference.shape
    long = [axis for axis, size in enumerate(shape) if size > 1]
    short = [axis for axis in range(len(shape)) if axis not in long]
    orders = itertools.permutations(long) if len(long) <= _MOST_AXES else ()
    fitting = (order for order in orders if [shape[axis] for axis in order] == wanted and list(order) != long)
    return [Layout((*short, *order)) for order in itertools.islice(fitting, _MOST_LAYOUTS)]


def _sample(value: Value) -> Value:
    places = sample_places(value.size)
    return _cleaned(value.reshape(-1)[places] if value.flags.c_contiguous else value.flat[places])


def _cleaned(sample: Value) -> Value:
    sample = (np.abs(sample) if sample.dtype.kind == "c" else widened(sample)).astype(np.float64)
    if sample.size and not MASK_LEVEL < sample.min() <= sample.max() < 1e100:
        sample = np.nan_to_num(sample, nan=0, posinf=0, neginf=-1e100).clip(-1e100, 1e100)
        if sample.max() < 0.1 * -sample.min():
            sample[sample <= MASK_LEVEL] = -1
    return sample


def _distance(ours: Value, theirs: Value) -> float:
    difference = ours - theirs
    return math.sqrt(float(difference @ difference) / (max(float(ours @ ours), float(theirs @ theirs)) or 1))


def _distances(ours: Value, theirs: Value) -> Value:
    """The distance between each row of `ours` and each row of `theirs`."""
    left, right = (ours**2).sum(axis=1)[:, None], (theirs**2).sum(axis=1)[None]
    squares = np.maximum(left + right - 2 * ours @ theirs.T, 0)
    return np.asarray(np.sqrt(squares / np.maximum(np.maximum(left, right), 1e-300)))


def _standardised(rows: Value) -> Value:
    return np.asarray((rows - rows.mean(axis=1, keepdims=True)) / np.maximum(rows.std(axis=1, keepdims=True), 1e-300))
