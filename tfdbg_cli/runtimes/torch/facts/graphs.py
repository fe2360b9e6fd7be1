"""Counts the autograd graphs that outlive their step, and finds the line that keeps them."""

import gc
import sys
from collections import deque
from collections.abc import Iterable, Sequence
from itertools import islice
from types import FrameType
from typing import Any
from weakref import WeakSet

import torch

from tfdbg_cli.runtimes.torch.training.backward import graph_behind
from tfdbg_cli.trace.facts import GraphsAlive
from tfdbg_cli.trace.raw_stack import capture_stack, user_frames
from tfdbg_cli.trace.source import Frame, ResolvedStack, Stack, is_user_file

_KEY = "tfdbg_graph"  # in an autograd node's metadata
_MOST_MARKED_NODES = 2000
_MOST_SEARCHED_NODES = 64
_SUSPICIOUS_STEPS = 2  # a loop often holds the step before, as its previous loss


class _Mark:
    """The nodes of one backward pass's graph share a mark, so it lives as long as any of them does."""

    def __init__(self, step: int) -> None:
        self.step = step


class Graphs:
    def __init__(self) -> None:
        self._marks: WeakSet[_Mark] = WeakSet()
        self._step = 0
        self._kept_at: Stack | None = None
        self._growth: _GrowthWatcher | None = None
        self._searches = 0
        self.is_searching = False  # whether `op_starting` is wanted

    def backward_starting(self, roots: Iterable[torch.Tensor], step: int) -> GraphsAlive:
        is_new_step, self._step = step != self._step, step
        if is_new_step:
            self.stop_searching()
            # Two searches are made, since the first may fall just before the program empties its list.
            if len(self._earlier_steps()) >= _SUSPICIOUS_STEPS and self._kept_at is None and self._searches < 2:
                gc.collect()  # a graph in a reference cycle is garbage, and is not being kept
                if len(self._earlier_steps()) >= _SUSPICIOUS_STEPS:
                    self._searches += 1
                    self.is_searching, self._growth = True, _GrowthWatcher(self._containers())
        mark = _Mark(step)
        self._marks.add(mark)
        for node in islice(graph_behind(roots), _MOST_MARKED_NODES):
            if node.next_functions:  # a weight's own node may last for the whole job
                node.metadata.setdefault(_KEY, mark)
        return GraphsAlive(self._earlier_steps(), step, self._kept_at, capture_stack())

    def op_starting(self, operands: Sequence[torch.Tensor], caller: FrameType | None) -> None:
        """An op that extends an earlier step's graph, as a running total does, is what keeps it."""
        if torch.is_grad_enabled() and any(map(self._has_old_graph, operands)):
            self.stop_searching()
            self._kept_at = self._kept_at or capture_stack(caller)

    def stop_searching(self) -> None:
        growth, self._growth, self.is_searching = self._growth, None, False
        if growth:
            growth.stop()
            self._kept_at = self._kept_at or growth.grew_at

    def _earlier_steps(self) -> list[int]:
        return sorted({mark.step for mark in self._marks if mark.step < self._step})

    def _has_old_graph(self, native: torch.Tensor) -> bool:
        marks = (node.metadata.get(_KEY) for node in islice(graph_behind([native]), _MOST_SEARCHED_NODES))
        return any(mark and mark.step < self._step for mark in marks)

    def _containers(self) -> list[Any]:
        """The lists and dicts that hold tensors of earlier steps, directly or through a tuple or a record."""
        held: list[Any] = [one for one in gc.get_objects() if type(one) is torch.Tensor and self._has_old_graph(one)]
        containers: list[Any] = []
        for _ in range(3):
            referrers = gc.get_referrers(*held)
            held = [one for one in referrers if one is not held and one is not containers and not _is_namespace(one)]
            containers += [one for one in held if isinstance(one, list | dict | deque | set)]
            del referrers
        return containers


def _is_namespace(holder: object) -> bool:
    return isinstance(holder, FrameType) or (isinstance(holder, dict) and "__builtins__" in holder)


class _GrowthWatcher:
    """Follows the user's lines until one of them adds to a container. No op shows a call such as `list.append`."""

    def __init__(self, containers: Sequence[Any]) -> None:
        self.grew_at: Stack | None = None
        self._containers = containers
        self._sizes = list(map(len, containers))
        self._lines: dict[int, Frame] = {}  # the line that each frame is running
        self._frames = [(frame, frame.f_trace) for frame in user_frames()]
        self._other_tracer = sys.gettrace()
        for frame, _ in self._frames:
            frame.f_trace = self._trace
            self._lines[id(frame)] = _line_of(frame)
        sys.settrace(self._trace)

    def stop(self) -> None:
        sys.settrace(self._other_tracer)
        for frame, other_tracer in self._frames:
            frame.f_trace = other_tracer
        self._frames, self._containers = [], ()

    def _trace(self, frame: FrameType, event: str, argument: object) -> Any:
        if self.grew_at or not self._containers or not is_user_file(frame.f_code.co_filename):
            return None
        if event != "call":
            sizes = list(map(len, self._containers))
            if any(new > old for new, old in zip(sizes, self._sizes, strict=True)):
                self.grew_at = ResolvedStack((self._lines[id(frame)],))
            self._sizes = sizes
        self._lines[id(frame)] = _line_of(frame)
        return self._trace


def _line_of(frame: FrameType) -> Frame:
    return Frame(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_qualname)
