"""What an analysis found, as data: a verdict, coded causes and places. Screens and JSON are renderings of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from enum import StrEnum, auto
from typing import Any, NamedTuple, NotRequired, TypedDict

from tfdbg_cli.analysis.input_sets import InputSet
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.details import fused_nodes, main_node_of


class Verdict(StrEnum):
    HEALTHY = "healthy"
    NONFINITE = "nonfinite"
    ERROR = "error"
    UNCHECKED = "unchecked"  # nothing was seen, or the watch was cut short before any fault
    SPIKE = "spike"
    HANG = "hang"
    SAME = "same"
    DIVERGE = "diverge"


class CauseCode(StrEnum):
    """What programs branch on, since the wording of a cause may change. A code is never renamed or reused.

    docs/reference/json.md lists them for users.
    """

    # Why an op raised, or why a NaN or an Inf appeared.
    EXCEPTION = auto()  # The op raised.
    INJECTED = auto()  # The user put the value there.
    NONFINITE_FEED = auto()  # It came in with the data.
    NONFINITE_WEIGHT = auto()  # A weight held it before the run began.
    NONFINITE_CONSTANT = auto()  # A constant in the program holds it.
    UNINITIALIZED_MEMORY = auto()  # The op read memory that no op was seen to write.
    OTHER_RANK = auto()  # Another rank sent it, or a sum over ranks overflowed.
    LOG_OF_ZERO = auto()  # The op took the log of 0.
    OUT_OF_DOMAIN = auto()  # The op is not finite at this input, as with sqrt(-1).
    DIVISION_BY_ZERO = auto()  # The op divided by 0.
    ZERO_OVER_ZERO = auto()  # The op divided 0 by 0.
    NEAR_ZERO_INPUT = auto()  # A log or a division gave Inf, and its operands were not kept.
    EPSILON_UNDERFLOW = auto()  # A float16 update divided by 0, as when the optimizer's epsilon rounds to 0.
    OVERFLOW = auto()  # The result is too large for its dtype.
    PARTIAL_SUM_OVERFLOW = auto()  # The inputs are so large that sums inside the op overflowed, which gave NaN.
    MASKED_ROW = auto()  # Softmax met a row in which every position is masked.
    MASKED_TARGET = auto()  # A loss read a position that was masked with -inf.
    INF_ARITHMETIC = auto()  # Arithmetic on a deliberate Inf gave NaN, as with 0 times inf.
    EMPTY_INPUT = auto()  # An input has no elements.
    EMPTY_REDUCTION = auto()  # A loss had no label that counts, or a deviation had a single element.
    INDEX_OUT_OF_RANGE = auto()  # A lookup filled a place with NaN, because its index is out of range.
    INVALID_VARIANCE = auto()  # A normalisation's variance is 0, negative or too large.
    UNEXPLAINED_NAN = auto()  # The op made a NaN from finite inputs, and tfdbg does not know how.
    UNEXPLAINED_INF = auto()  # The op made an Inf from finite inputs, and tfdbg does not know how.
    COMPILED_ONLY = auto()  # Only the compiled code has the NaN or Inf.
    SWALLOWED_OVERFLOW = auto()  # The op overflowed, and a later op made a wrong finite number of the Inf.
    INTEGER_WRAP = auto()  # An integer did not fit its dtype and wrapped round, which led to the fault.
    NONFINITE_LEARNING_RATE = auto()  # The learning rate is NaN or Inf.
    NONFINITE_CHECKPOINT = auto()  # It was loaded from a checkpoint. The cause gives the key.
    NONFINITE_BATCH = auto()  # A worker of a data loader made it. The cause gives the rows.
    FOREIGN_KERNEL = auto()  # Code that tfdbg cannot see wrote it, such as a Triton or C++ kernel.
    NO_ALIGNMENT = auto()  # A CTC loss has too few frames for a sample's labels.
    LABEL_OUT_OF_RANGE = auto()  # A loss was given a label that is no class.
    NOT_POSITIVE_DEFINITE = auto()  # A Cholesky decomposition was given such a matrix.
    SINGULAR_MATRIX = auto()  # A solver, an inverse or a log-determinant was given a singular matrix.
    REPEATED_EIGENVALUES = auto()  # The derivative of eigenvectors or singular vectors met two equal values.
    REPLAY_RAISED = auto()  # The op raises by itself, where compiled code went on and gave a NaN or Inf.
    NOT_REPRODUCED = auto()  # Only the real run has it, and tfdbg does not know why. The place is a lead.
    OPTIMIZED_ONLY = auto()  # Only the optimised graph has it.

    # Why a step stands out from the steps before it.
    LOSS_SPIKE = auto()  # The loss rose out of its band.
    GRADIENT_SPIKE = auto()  # The gradient norm rose out of its band.

    # Why ranks wait for each other.
    MISSED_COLLECTIVE = auto()  # This rank has not called the collective that others wait in.
    EXTRA_COLLECTIVE = auto()  # This rank waits in a collective that most ranks did not call.
    MISMATCHED_COLLECTIVE = auto()  # This rank called another collective than most ranks, or gave it other shapes.

    # Why two runs diverge.
    DIFFERENT_INPUT = auto()  # The sides were given different values for a feed or a stored tensor.
    DIFFERENT_OP = auto()  # The sides have different ops in this place.
    EXTRA_OP = auto()  # Only one side runs this node.
    DIFFERENT_ATTRIBUTE = auto()  # The same op has another setting, such as its axis.
    DIFFERENT_EPSILON = auto()  # A normalisation has another epsilon.
    DIFFERENT_OPERAND = auto()  # The node reads a weight or a literal that differs.
    DIFFERENT_WIRING = auto()  # The same op reads another tensor.
    DIFFERENT_SHAPE = auto()  # The node gives another shape.
    DIFFERENT_AXIS_ORDER = auto()  # A transpose puts the axes in another order.
    DIFFERENT_FROM_OTHER_LAYER = auto()  # It differs from a layer on which both sides agree.
    FOLDED_NORMALIZATION = auto()  # A normalisation was folded into one side's weights, with another result.
    RANDOMNESS = auto()  # The sides drew different random numbers.
    QUANTIZATION = auto()  # Only one side quantises here.
    NARROWER_DTYPE = auto()  # One side computes or stores this in a narrower dtype.
    WIDENED_OVERFLOW = auto()  # The node overflows float16, and only one side goes on in a wider dtype.
    STALLED_UPDATE = auto()  # A weight's updates are too small to change it in its dtype.
    MISSING_GRADIENT = auto()  # Both sides train, and only one computes this weight's gradient.
    MISSING_UPDATE = auto()  # Both sides compute this weight's gradient, and only one updates the weight.
    TRAINING_MODE = auto()  # A dropout or a batch normalisation is in training mode on one side only.
    TRANSPOSED_WEIGHT = auto()  # One side's weight is the other's, transposed.
    TANH_GELU = auto()  # One side has the exact GELU, and the other its approximation by tanh.
    REPLAY_MISMATCH = auto()  # One side's real run gave another value than its nodes do one by one.
    MISCOMPILED = auto()  # Compiled code differs from eager code by more than rounding.
    DIFFERENT_RESULT = auto()  # Only results could be compared, and they differ.
    DIFFERENT_WEIGHT = auto()  # Two checkpoints hold different values for it.
    MISSING_WEIGHT = auto()  # Only the first checkpoint has it.
    EXTRA_WEIGHT = auto()  # Only the second checkpoint has it.
    UNEXPLAINED_DIFFERENCE = auto()  # The same inputs give different values, for no known reason.


@dataclass(frozen=True)
class Cause:
    code: CauseCode
    text: str
    advice: str = ""


class NonFinite(StrEnum):
    """The two ways in which a number can fail to be finite."""

    NAN = "NaN"
    INF = "Inf"


class Hop(NamedTuple):
    """A tensor on the path from an origin to a result, and the form that the fault has there."""

    tensor: Tensor
    kind: NonFinite | None  # None where it is a number that is finite, but wrong


@dataclass(frozen=True)
class Origin:
    """Where a fault began, and why."""

    execution: Execution | None  # the op that made the fault, or the first op to read a non-finite weight or feed
    tensor: Tensor | None  # None if the op raised, or if only the real run has the fault
    cause: Cause
    kind: NonFinite | None = None  # None if the op raised, or if its integer result wrapped round
    index: tuple[int, ...] | None = None  # of the first element at fault
    path: Sequence[Hop] = ()  # from the origin's tensor to a result


@dataclass(frozen=True)
class Harmless:
    """A tensor in which a NaN or an Inf first appears, and which is not to blame for any result."""

    tensor: Tensor
    deliberate: bool  # the program wrote it on purpose, as a mask for example


class PlaceJson(TypedDict):
    node: str | None
    op: str | None
    tensor: str | None
    index: list[int] | None
    file: str | None
    line: int | None
    phase: str | None
    run: int | None
    step: int | None
    iteration: int | None
    rank: int | None
    nodes: NotRequired[list[str]]  # for a kernel of the optimised graph: all that it stands for, `node` among them


class OriginJson(PlaceJson):
    cause: str
    code: str


class FindingJson(TypedDict):
    verdict: str
    origin: OriginJson | None
    chain: list[PlaceJson]
    origins: list[OriginJson]
    harmless: list[PlaceJson]
    notes: list[str]
    unseen: list[str]
    inputs: NotRequired[dict[str, Any]]  # these two only for a set of inputs
    ranked: NotRequired[list[dict[str, Any]]]


@dataclass(frozen=True)
class Finding:
    """One detector's verdict on one run, with the evidence."""

    verdict: Verdict
    origins: Sequence[Origin] = ()  # earliest first
    harmless: Sequence[Harmless] = ()
    untraced: Sequence[Tensor] = ()  # non-finite tensors that were made by ops that tfdbg did not see
    ignored: Sequence[Origin] = ()  # origins that match one of the user's --ignore patterns
    notes: Sequence[str] = ()
    unseen: Sequence[Unseen] = ()  # the parts of the program that the verdict does not cover
    warnings: Sequence[str] = ()  # why a healthy verdict may not hold on another device; they lead the screen
    inputs: InputSet | None = field(default=None, kw_only=True)  # the set that this is the worst input of

    @property
    def is_fault(self) -> bool:
        return self.verdict not in (Verdict.HEALTHY, Verdict.UNCHECKED)

    def with_unseen(self, parts: Sequence[Unseen]) -> "Finding":
        """This finding, naming what it does not cover. A healthy one becomes unchecked if the watch was cut short."""
        unseen = list(dict.fromkeys([*self.unseen, *parts]))
        notes = list(dict.fromkeys([*self.notes, *(missed.reason for missed in unseen)]))
        is_unchecked = self.verdict is Verdict.HEALTHY and any(missed.cut_short for missed in unseen)
        return replace(self, verdict=Verdict.UNCHECKED if is_unchecked else self.verdict, notes=notes, unseen=unseen)

    def to_json(self) -> FindingJson:
        origins = [
            origin_json(place_json(origin.execution, origin.tensor, origin.index), origin.cause)
            for origin in self.origins
        ]
        path = self.origins[0].path if self.origins else ()
        data: FindingJson = {
            "verdict": self.verdict.value,
            "origin": origins[0] if origins else None,
            "chain": [place_json(hop.tensor.producer, hop.tensor) for hop in path],
            "origins": origins,
            "harmless": [place_json(harmless.tensor.producer, harmless.tensor) for harmless in self.harmless],
            "notes": [*self.warnings, *self.notes],
            "unseen": list(dict.fromkeys(unseen.part for unseen in self.unseen)),
        }
        if self.inputs:
            data["inputs"], data["ranked"] = self.inputs.to_json(), self.inputs.ranked_json()
        return data


def place_json(execution: Execution | None, tensor: Tensor | None, index: Sequence[int] | None = None) -> PlaceJson:
    """A place in a run, in the form that all findings share. Whatever is unknown is None."""
    frame = execution.node.location() if execution else None
    place: PlaceJson = {
        "node": execution.node.name if execution else None,
        "op": execution.node.op if execution else None,
        "tensor": tensor.name if tensor else None,
        "index": None if index is None else list(index),
        "file": frame.file if frame else None,
        "line": frame.line if frame else None,
        "phase": execution.node.phase.value if execution else None,
        "run": execution.run_number if execution else None,
        "step": execution.step if execution else None,
        "iteration": execution.iteration[-1] if execution and execution.iteration else None,
        "rank": execution.rank if execution else None,
    }
    if execution and (nodes := fused_nodes(execution.node)):
        place["node"], place["nodes"] = main_node_of(execution.node), list(nodes)
    return place


def origin_json(place: PlaceJson, cause: Cause) -> OriginJson:
    return {**place, "cause": cause.text, "code": cause.code.value}
