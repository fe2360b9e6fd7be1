"""Times a run's kernels with torch's own profiler, and counts their FLOPs with torch's own formulas."""

import time
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch.autograd.profiler_util import FunctionEvent

from tfdbg_cli.runtimes.torch.capture.ops import Op
from tfdbg_cli.runtimes.torch.internals import CPU_DEVICE, profiler_range
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.profile import Profile, Timing

_MARK = "tfdbg#"


class Profiler:
    """Profiles one run. Each of the program's ops is marked, so that the ops of our own checks can be left out."""

    def __init__(self, warm_up: bool) -> None:
        self._warm_up = warm_up
        self._calls: list[tuple[Op, list[Execution]]] = []
        self._torch = torch.autograd.profiler.profile(
            use_kineto=True, use_device="cuda" if torch.cuda.is_initialized() else None
        )
        self._torch.__enter__()
        self._started = self._last = time.perf_counter()
        self._overhead = 0.0  # seconds spent in tfdbg

    def call(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        self._calls.append((op, []))
        with profiler_range(f"{_MARK}{len(self._calls) - 1}"):
            start = time.perf_counter()
            try:
                return op.run(*args, **kwargs)
            finally:
                self._overhead -= time.perf_counter() - start

    def computed(self, execution: Execution) -> None:
        """Credit the last call's time to this execution."""
        self._calls[-1][1].append(execution)

    def spent(self, since: float) -> None:
        """Count the time since then as tfdbg's overhead, apart from what was spent in `call`."""
        self._last = time.perf_counter()
        self._overhead += self._last - since

    def finish(self) -> Profile:
        self._torch.__exit__(None, None, None)
        wall_us = (self._last - self._started - self._overhead) * 1e6
        marks = [event for event in self._torch.function_events if event.name.startswith(_MARK)]
        timings = [self._timing(mark) for mark in marks if mark.device_type == CPU_DEVICE and mark.cpu_children]
        wall_us = max(wall_us, sum(timing.duration_us for timing in timings))
        return Profile(wall_us, timings, "torch.profiler, on the eager program", self._warm_up)

    def _timing(self, mark: FunctionEvent) -> Timing:
        op, executions = self._calls[int(mark.name.removeprefix(_MARK))]
        kernel = max(mark.cpu_children, key=lambda child: child.cpu_time_total)
        nodes = tuple(execution.node.name for execution in executions)
        name = executions[0].node.op if executions else op.name
        duration = kernel.device_time_total or kernel.cpu_time_total
        return Timing(kernel.name, name, nodes, kernel.time_range.start, duration, kernel.thread)


def count_flops(op: Op, args: Sequence[Any], kwargs: Mapping[str, Any], returned: Any) -> int | None:
    from torch.utils.flop_counter import flop_registry

    formula = flop_registry.get(op.func.overloadpacket)
    return int(formula(*args, **kwargs, out_val=returned)) if formula else None
