"""Removes from a run's messages what `--no-values` and `--no-source` promise to leave out."""

import json
import re
from collections.abc import Iterable
from typing import Final

import ml_dtypes

from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.trace.values import is_inexact

# Fewer numbers than this could be worked out from their extremes, mean and deviation.
_FEWEST_HIDDEN_BY_STATISTICS = 5
_FIGURES: Final = ("min", "max", "mean", "std")
_EXCEPTION_CLASS = re.compile(r"[A-Za-z_]\w*(?=: )")
_LITERAL = "constant"
_WITHHELD = "(message withheld)"


def withhold_values(head: pb.RunHead, body: pb.RunBody) -> None:
    _withhold_messages(head, body)
    # A literal may be named by its value.
    literals = {tensor.name for tensor in body.tensors if tensor.role == "constant" and not tensor.producer_id}
    for node in body.nodes:
        node.ClearField("attributes_json")  # scalar operands and constants
        node.inputs[:] = [_LITERAL if name in literals else name for name in node.inputs]
    results = set(body.result_ids)
    for number, tensor in enumerate(body.tensors, 1):
        if tensor.name in literals:
            tensor.name = _LITERAL
        if tensor.HasField("statistics"):
            is_loss = number in results and tensor.statistics.size == 1 and tensor.role == "computed"
            _round_statistics(tensor.statistics, tensor.dtype, is_loss)


def withhold_source(head: pb.RunHead, body: pb.RunBody) -> None:
    _withhold_messages(head, body)
    for table in (body.frames, body.stacks, body.sources, body.variables):
        del table[:]
    for node in body.nodes:
        node.stack_id = node.scope_stack_id = 0
        if node.attributes_json:
            # Exporters put paths and stacks in text attributes.
            attributes = json.loads(node.attributes_json)
            without_text = {name: value for name, value in attributes.items() if '"' not in json.dumps(value)}
            node.attributes_json = json.dumps(without_text)


def _hides_elements(stats: pb.Statistics) -> bool:
    """Whether the statistics describe many different elements, and so give none of them away."""
    finite = stats.size - stats.nan - stats.posinf - stats.neginf
    return finite >= _FEWEST_HIDDEN_BY_STATISTICS and (stats.min != stats.max or stats.min == 0)


def _round_statistics(stats: pb.Statistics, dtype: str, is_loss: bool) -> None:
    """Round the statistics to three digits, since the extremes are elements.

    Those of integers are removed, since they may be token ids. So are those that would give away the elements.
    """
    stats.sample, stats.sample_dtype, stats.integer_min, stats.integer_max = b"", "", "", ""
    # The extremes of a mask (0 and 1, or the dtype's lowest number) are no secret, and `why` needs them exactly.
    if (stats.min, stats.max) == (0, 1) and is_inexact(dtype) and _hides_elements(stats):
        return
    is_float = dtype.startswith(("float", "bfloat"))
    lowest = float(ml_dtypes.finfo(dtype).min) if is_float else None  # type: ignore[no-untyped-call]
    keep = is_inexact(dtype) and (is_loss or _hides_elements(stats))
    for figure in _FIGURES:
        if not stats.HasField(figure) or (number := getattr(stats, figure)) == lowest:
            continue
        if keep:
            setattr(stats, figure, float(f"{number:.3g}"))
        else:
            stats.ClearField(figure)


def _withhold_messages(head: pb.RunHead, body: pb.RunBody) -> None:
    """Remove every error's text. A runtime's messages quote elements, paths and lines in too many ways to filter."""
    withhold_errors([head, *body.executions], body.unseen)
    if body.disagreement:
        body.disagreement = f"The watched run differed from the program's own {_WITHHELD}."
    if body.notices:
        body.notices[:] = [f"Part of this run may not have been watched {_WITHHELD}."]


def withhold_errors(fallible: Iterable[pb.RunHead | pb.Execution | pb.Ending], unseen: Iterable[pb.Unseen]) -> None:
    """Cut each error down to its exception's class. Why a part was not seen goes too, since it may quote an error."""
    for failed in fallible:
        if failed.error:
            name = _EXCEPTION_CLASS.match(failed.error)
            failed.error = f"{name[0]}: {_WITHHELD}" if name else _WITHHELD
    for missed in unseen:
        missed.reason = f"Part of the program was not checked {_WITHHELD}."
