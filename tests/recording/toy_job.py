"""The recording of a data-parallel job with more ranks than a machine could run."""

import numpy as np

from tests.recording.support import is_fault
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.writer import Policy, Writer
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Capability, Run, Runtime


def write_job(folder, ranks, steps, culprit, bad_step, layers=2, extra_runs_of_rank_0=0):
    """In each step a rank takes a log, passes it through layers and joins an all-reduce. One log is NaN."""
    for rank in range(ranks):
        writer = Writer(str(folder), Policy(), is_fault, RankInfo(rank, ranks))
        extra = extra_runs_of_rank_0 if rank == 0 else 0
        for number in range(1, extra + steps + 1):
            run = Run(Runtime("toy", Capability.NONE), number=number, rank=rank, watched=True, finished=True)
            step = number - extra
            mine = np.float32([1, np.nan if (rank, step) == (culprit, bad_step) else 2])
            _add(run, "log", OpKind.LOG, mine)
            for layer in range(layers):
                _add(run, f"layer{layer}", OpKind.ELEMENTWISE, mine)
            if step > 0:
                _add(run, "all_reduce", OpKind.COLLECTIVE, np.float32([1, np.nan if step == bad_step else 2]))
            run.results = run.tensors[-1:]
            writer.write(run, run.results)


def _add(run, name, kind, value):
    output = Tensor.of(name, value)
    if kind is OpKind.ELEMENTWISE:
        output.stats = run.tensors[-1].statistics()
    run.add(Execution(Node(name, name, kind), run.tensors[-1:], [output]))
