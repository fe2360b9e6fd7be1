"""Explains a loss that is NaN or Inf by its labels. Each explanation is checked against the values that were kept."""

from itertools import pairwise

import numpy as np

from tfdbg_cli.analysis.findings import Cause, CauseCode
from tfdbg_cli.core.names import counted
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.details import ctc_samples, ignored_label


def ctc_cause(execution: Execution) -> Cause | None:
    """CTC needs a frame for each label, and one more for a blank between two equal labels."""
    samples = ctc_samples(execution)
    for row, (labels, frames) in enumerate(samples):
        repeats = sum(first == second for first, second in pairwise(labels))
        if len(labels) + repeats > frames:
            with_repeats = f" and {counted(repeats, 'repeat')}" if repeats else ""
            return Cause(
                CauseCode.NO_ALIGNMENT,
                f"no alignment exists for sample {row}: with {counted(len(labels), 'label')}{with_repeats} "
                f"it needs {len(labels) + repeats} frames, and has {frames}",
                "drop samples whose target is too long for their input, downsample less, or set zero_infinity",
            )
    return None


def labels_cause(execution: Execution) -> Cause | None:
    """For a loss whose inputs are scores, integer labels and perhaps a weight for each class."""
    labels = execution.inputs[1].value_or_none() if len(execution.inputs) > 1 else None
    shape = execution.inputs[0].shape if execution.inputs else ()
    if labels is None or labels.dtype.kind not in "iu" or not labels.size or not shape:
        return None
    ignored, classes = ignored_label(execution.node), shape[min(1, len(shape) - 1)]
    counting = labels.ravel() if ignored is None else labels[labels != ignored]
    if not counting.size:
        return Cause(
            CauseCode.EMPTY_REDUCTION,
            f"0/0: every target is ignored (all {labels.size} labels are {ignored}), so the mean is over nothing",
            "skip such a batch, or sum the loss and divide by a count of at least 1",
        )
    if (outside := counting[(counting < 0) | (counting >= classes)]).size:
        return Cause(
            CauseCode.LABEL_OUT_OF_RANGE,
            f"the label {outside[0]} is out of range: there are {classes} classes, numbered from 0",
            "check the number of classes, and that labels count from 0",
        )
    weights = execution.inputs[2].value_or_none() if len(execution.inputs) > 2 else None
    if weights is not None and weights.shape == (classes,) and not np.any(weights[counting]):
        return Cause(
            CauseCode.EMPTY_REDUCTION,
            "0/0: every label in the batch is of a class whose weight is 0",
            "skip such a batch, or give each class a weight above 0",
        )
    return None
