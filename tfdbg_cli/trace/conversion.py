"""The protocol between a runtime that converts a model to a narrower dtype, and the search that chooses how."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

Values = Mapping[str, Value]  # a feed by input name, or results by output name


@dataclass(frozen=True)
class Scheme:
    """One way to convert a model, whichever of its nodes are kept in float32."""

    name: str
    per_channel: bool = False  # whether a weight has one scale for each output channel
    weight_bits: int = 8
    static: bool = False  # whether the scales of activations are fixed in advance, from sample inputs
    wide_weights: bool = False  # in float16, whether a kept node's weights are stored in float32 too
    fallback: bool = False  # it is tried only if the other schemes have to keep nodes in float32


class LoadedModel(Protocol):
    """A model in its runtime. Its methods raise whatever the runtime raises."""

    def run(self, feed: Values) -> Values:
        """The results that a program gets on this machine."""

    def run_every_way(self, feed: Values) -> Sequence[Values]:
        """The same, and also in true float16 if the model has any."""


class Candidate(Protocol):
    """A converted model that has not been written yet."""

    size: int  # in bytes, with its weights

    def load(self) -> LoadedModel: ...

    def save(self, path: Path) -> None:
        """Write the model, and beside it any other file that it needs."""


class Conversion(Protocol):
    """The work of one scheme, from which any mix of narrow and float32 nodes is cheap to make."""

    costs: Mapping[str, int]  # for each node that can be narrow, the bytes that keeping it in float32 adds

    def keeping(self, nodes: Collection[str]) -> Candidate: ...


class Converter(Protocol):
    """Converts one float32 model to one dtype. Nodes have the names that they have in its traces."""

    dtype: str
    schemes: Sequence[Scheme]
    original: LoadedModel
    nodes: Sequence[Node]
    size: int  # of the original, in bytes
    files: Sequence[Path]  # the original's files, which must never be written

    def trace(self, feed: Values, plan: Plan) -> Run:
        """A run of the original."""

    def convert(self, scheme: Scheme, feeds: Sequence[Values]) -> Conversion:
        """`feeds` calibrate a static scheme."""

    def companions(self, path: Path) -> Sequence[Path]:
        """The other files that saving a candidate at `path` writes."""

    def load(self, path: Path) -> LoadedModel:
        """Load a saved candidate as a program would."""
