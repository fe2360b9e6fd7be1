"""Explains a NaN or an Inf that no op of the run computed: in a feed, a weight, a constant, or data from outside."""

import math
import re
from collections.abc import Sequence
from dataclasses import replace
from itertools import takewhile

from tfdbg_cli.analysis.findings import Cause, CauseCode, Hop, NonFinite
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import Arrival, nonfinite_settings

_LEARNING_RATE = re.compile(r"(^|[\W_])(lr|learning_rate)(_\d+|:\d+)?$")
_CHECK_SCHEDULE = "check the schedule that sets it, above all at its start and past its planned end"
_STORED = (CauseCode.NONFINITE_FEED, CauseCode.NONFINITE_WEIGHT, CauseCode.NONFINITE_CONSTANT)
_MOST_ROWS = 8


def stored_cause(tensor: Tensor, kind: NonFinite) -> Cause:
    if tensor.role is Role.FEED:
        return Cause(
            CauseCode.NONFINITE_FEED,
            f"a bad feed: the {kind} came in with the data",
            "check the code that prepares this input",
        )
    if tensor.role is Role.WEIGHT:
        return Cause(
            CauseCode.NONFINITE_WEIGHT,
            f"a bad weight: {tensor.name} held the {kind} before the run began",
            "check the checkpoint, and the training or conversion that wrote it",
        )
    return Cause(
        CauseCode.NONFINITE_CONSTANT,
        f"a bad constant: the program holds the {kind}",
        "check where this constant comes from",
    )


def arrival_cause(arrival: Arrival, tensor: Tensor, kind: NonFinite) -> Cause:
    if arrival.source == "checkpoint":
        key = f", under the key {arrival.key}" if arrival.key else ""
        return Cause(
            CauseCode.NONFINITE_CHECKPOINT,
            f"{tensor.name} held the {kind} when it was loaded from {arrival.file or 'a checkpoint'}{key}",
            "check the training or conversion that wrote the checkpoint, or load an earlier one",
        )
    if arrival.source == "loader":
        shown = ", ".join(map(str, arrival.rows[:_MOST_ROWS])) + (" and more" if arrival.rows[_MOST_ROWS:] else "")
        rows = f"{'rows' if arrival.rows[1:] else 'row'} {shown} of " if shown else ""
        return Cause(
            CauseCode.NONFINITE_BATCH,
            f"the {kind} came from a worker of the data loader, in {rows}{arrival.key or 'the batch'}",
            "check those samples and their transforms; with num_workers=0, tfdbg sees the ops that make them",
        )
    place = f"inside {arrival.call}, " if arrival.call else ""
    return Cause(
        CauseCode.FOREIGN_KERNEL,
        f"the {kind} was written {place}by code that tfdbg cannot see, such as a Triton or C++ kernel",
        "check that code's inputs against its domain, and that it writes every element",
    )


def setting_cause(reader: Execution | None) -> Cause | None:
    """The cause, if an optimizer's op ran while one of the optimizer's own settings was not finite."""
    settings = nonfinite_settings(reader.node) if reader else {}
    if "lr" in settings:
        text = f"the learning rate is {_spelled(settings['lr'])}, so the update ruins the weights"
        return Cause(CauseCode.NONFINITE_LEARNING_RATE, text, _CHECK_SCHEDULE)
    for name, value in settings.items():
        text = f"the optimizer's setting {name} is {_spelled(value)}"
        return Cause(CauseCode.NONFINITE_CONSTANT, text, "check the code that sets it")
    return None


def with_learning_rate(cause: Cause, path: Sequence[Hop]) -> Cause:
    """Says so if the fault passes through the learning rate, which is known by its name or by how it is used."""
    numbers = takewhile(lambda hop: math.prod(hop.tensor.shape) == 1, path)
    rate = next((hop for hop in numbers if _LEARNING_RATE.search(hop.tensor.name)), None)
    if rate and cause.code in _STORED:
        text = f"the learning rate, {rate.tensor.name}, is {rate.kind}"
        return Cause(CauseCode.NONFINITE_LEARNING_RATE, text, _CHECK_SCHEDULE)
    if rate:
        return replace(cause, text=f"{cause.text}. That makes the learning rate, {rate.tensor.name}, {rate.kind}")
    if _scales_the_update(path):
        return replace(cause, text=f"{cause.text}. This number scales the whole update, as a learning rate does")
    return cause


def _scales_the_update(path: Sequence[Hop]) -> bool:
    """Whether the fault stays a single number until the optimizer spreads it over a tensor, as it does its rate."""
    for count, hop in enumerate(path):
        maker = hop.tensor.producer
        if math.prod(hop.tensor.shape) != 1:
            return count > 0 and maker is not None and maker.node.phase is Phase.OPTIMIZER
        if maker and any(math.prod(source.shape) != 1 for source in maker.inputs):
            return False
    return False


def _spelled(number: str) -> str:
    return "NaN" if number == "nan" else number
