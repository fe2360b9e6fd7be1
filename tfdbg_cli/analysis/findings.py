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

    docs/guides/why.md and docs/guides/diff.md say what each one means.
    """

    # Why an op raised, or why a NaN or an Inf appeared.
    EXCEPTION = auto()
    INJECTED = auto()
    NONFINITE_FEED = auto()
    NONFINITE_WEIGHT = auto()
    NONFINITE_CONSTANT = auto()
    UNINITIALIZED_MEMORY = auto()
    OTHER_RANK = auto()
    LOG_OF_ZERO = auto()
    OUT_OF_DOMAIN = auto()
    DIVISION_BY_ZERO = auto()
    ZERO_OVER_ZERO = auto()
    NEAR_ZERO_INPUT = auto()
    EPSILON_UNDERFLOW = auto()
    OVERFLOW = auto()
    PARTIAL_SUM_OVERFLOW = auto()
    MASKED_ROW = auto()
    MASKED_TARGET = auto()
    INF_ARITHMETIC = auto()
    EMPTY_INPUT = auto()
    EMPTY_REDUCTION = auto()
    INDEX_OUT_OF_RANGE = auto()
    INVALID_VARIANCE = auto()
    UNEXPLAINED_NAN = auto()
    UNEXPLAINED_INF = auto()
    COMPILED_ONLY = auto()
    SWALLOWED_OVERFLOW = auto()
    INTEGER_WRAP = auto()
    NONFINITE_LEARNING_RATE = auto()
    NONFINITE_CHECKPOINT = auto()
    NONFINITE_BATCH = auto()
    FOREIGN_KERNEL = auto()
    NO_ALIGNMENT = auto()
    LABEL_OUT_OF_RANGE = auto()
    NOT_POSITIVE_DEFINITE = auto()
    SINGULAR_MATRIX = auto()
    REPEATED_EIGENVALUES = auto()
    REPLAY_RAISED = auto()
    NOT_REPRODUCED = auto()
    OPTIMIZED_ONLY = auto()

    # Why a step stands out from the steps before it.
    LOSS_SPIKE = auto()
    GRADIENT_SPIKE = auto()

    # Why ranks wait for each other.
    MISSED_COLLECTIVE = auto()
    EXTRA_COLLECTIVE = auto()
    MISMATCHED_COLLECTIVE = auto()

    # Why two runs diverge.
    DIFFERENT_INPUT = auto()
    DIFFERENT_OP = auto()
    EXTRA_OP = auto()
    DIFFERENT_ATTRIBUTE = auto()
    DIFFERENT_EPSILON = auto()
    DIFFERENT_OPERAND = auto()
    DIFFERENT_WIRING = auto()
    DIFFERENT_SHAPE = auto()
    DIFFERENT_AXIS_ORDER = auto()
    DIFFERENT_FROM_OTHER_LAYER = auto()
    FOLDED_NORMALIZATION = auto()
    RANDOMNESS = auto()
    QUANTIZATION = auto()
    NARROWER_DTYPE = auto()
    WIDENED_OVERFLOW = auto()
    STALLED_UPDATE = auto()
    MISSING_GRADIENT = auto()
    MISSING_UPDATE = auto()
    TRAINING_MODE = auto()
    TRANSPOSED_WEIGHT = auto()
    TANH_GELU = auto()
    REPLAY_MISMATCH = auto()
    MISCOMPILED = auto()
    DIFFERENT_RESULT = auto()
    DIFFERENT_WEIGHT = auto()
    MISSING_WEIGHT = auto()
    EXTRA_WEIGHT = auto()
    UNEXPLAINED_DIFFERENCE = auto()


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
