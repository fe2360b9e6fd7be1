"""Takes out of a run's messages what `--no-values` and `--no-source` promise is not there."""

import json
import re

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.trace.values import is_inexact

# The extremes, mean and deviation of this many numbers are as good as the numbers.
_FEWEST_HIDDEN_BY_STATISTICS = 5
_FIGURES = ("min", "max", "mean", "std")
_EXCEPTION_CLASS = re.compile(r"[A-Za-z_]\w*(?=: )")
_WITHHELD = "(message withheld)"


def withhold_values(head: pb.RunHead, body: pb.RunBody) -> None:
    _withhold_messages(head, body)
    for node in body.nodes:
        node.ClearField("attributes_json")  # scalar operands and constants
    results = set(body.result_ids)
    for number, tensor in enumerate(body.tensors, 1):
        if tensor.HasField("statistics"):
            is_loss = number in results and tensor.statistics.size == 1 and tensor.role == "computed"
            _blur(tensor.statistics, keep=is_inexact(tensor.dtype) and (is_loss or _is_crowd(tensor.statistics)))


def withhold_source(head: pb.RunHead, body: pb.RunBody) -> None:
    _withhold_messages(head, body)
    for table in (body.frames, body.stacks, body.sources):
        del table[:]
    for node in body.nodes:
        node.stack_id = node.scope_stack_id = 0
        if node.attributes_json:
            # Exporters put paths and stacks in text attributes.
            attributes = json.loads(node.attributes_json)
            node.attributes_json = json.dumps({k: v for k, v in attributes.items() if '"' not in json.dumps(v)})


def _is_crowd(stats: pb.Statistics) -> bool:
    """Whether the figures describe many different elements, not one or a few."""
    finite = stats.size - stats.nan - stats.posinf - stats.neginf
    return finite >= _FEWEST_HIDDEN_BY_STATISTICS and (stats.min != stats.max or stats.min == 0)


def _blur(stats: pb.Statistics, keep: bool) -> None:
    """The extremes are elements, so only their first digits stay. Those of integers may be token ids, so none do."""
    stats.sample, stats.sample_dtype, stats.integer_min, stats.integer_max = b"", "", "", ""
    for figure in _FIGURES:
        if not keep:
            stats.ClearField(figure)  # type: ignore[arg-type]
        elif stats.HasField(figure):  # type: ignore[arg-type]
            setattr(stats, figure, float(f"{getattr(stats, figure):.3g}"))


def _withhold_messages(head: pb.RunHead, body: pb.RunBody) -> None:
    """A runtime's messages quote elements, paths and lines in ways that no pattern could find."""
    for failed in (head, *body.executions):
        if failed.error:
            name = _EXCEPTION_CLASS.match(failed.error)
            failed.error = f"{name[0]}: {_WITHHELD}" if name else _WITHHELD
    if body.disagreement:
        body.disagreement = f"The watched run differed from the program's own {_WITHHELD}."
    if body.notices:
        body.notices[:] = [f"Part of this run may not have been watched {_WITHHELD}."]
