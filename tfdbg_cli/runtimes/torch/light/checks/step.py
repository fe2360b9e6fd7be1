"""All that is known of the open step: its tape, its probes and its gradients."""

import math
from collections.abc import Callable, Iterable
from dataclasses import MISSING, fields
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import torch

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.runtimes.torch.capture.names import NamedNatives
from tfdbg_cli.runtimes.torch.capture.special import current_rank
from tfdbg_cli.runtimes.torch.capture.storage import StorageTable, TorchTensor
from tfdbg_cli.runtimes.torch.light.checks.edges import (
    Edge,
    Gradients,
    Number,
    Probe,
    read_together,
    total_of,
    total_of_bytes,
)
from tfdbg_cli.runtimes.torch.light.internals import base_of
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Model, ModelStart, Weights
from tfdbg_cli.runtimes.torch.light.tape.state import Modes
from tfdbg_cli.runtimes.torch.light.tape.tape import Entry, Made, Tape
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.model import Role, Tensor
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.run import Graph, Run, Runtime

_NO_PLAN = Plan()
_CONTAINERS = (dict, list, tuple)
_MOST_MEMBERS = 256  # of one argument
Naming = Callable[[], NamedNatives]
Totals = dict[int, float | bytes | None]  # by a tensor's identity, its `total_of` or its `finite_bytes`

_FACTORIES = {field.name: field.default_factory for field in fields(Run) if field.default_factory is not MISSING}


class NativeRun(Run):
    """The Run of a step that is not traced. One is made at every step, so it builds only what someone asks for.

    Its feeds and weights can be asked for only at its start, so that a run that is kept holds no tensor.
    """

    def __init__(self, runtime: Runtime, label: str, name_feeds: Naming, name_weights: Naming) -> None:
        self.runtime, self.label, self.light = runtime, label, True
        self.name_feeds, self.name_weights = name_feeds, name_weights
        self.executions, self.results, self.notices, self.unseen = [], [], [], []

    def __getattr__(self, name: str) -> Any:
        if name not in _FACTORIES:
            raise AttributeError(name)
        made = vars(self)[name] = _stored(self.name_feeds(), Role.FEED) if name == "feeds" else _FACTORIES[name]()
        return made

    @cached_property
    def rank(self) -> int | None:  # type: ignore[override]
        return current_rank()

    def load_graph(self) -> Graph:
        return Graph(weights=_stored(self.name_weights(), Role.WEIGHT))


def _stored(natives: NamedNatives, role: Role) -> dict[str, Tensor]:
    """Tensors that can be read and written for as long as the program keeps their memory."""
    table = StorageTable()
    found: dict[str, Tensor] = {}
    for name, native in natives:
        storage, layout = table.locate(native)
        tensor = found[name] = storage.current.setdefault(layout, TorchTensor(name, role, storage, layout))
        tensor.write = tensor.overwrite
    return found


class Call(NamedTuple):
    """A call without its tensors. Two runs whose calls are equal did the same thing to different data."""

    function: Function | None  # None for an update
    stack: RawStack
    callee: Callee  # as the hooks gave it
    kind: CallKind  # as it was taped: a module that has no weights only computes
    modes: Modes
    is_random: bool = False  # the random state is saved before it
    model: Model | None = None
    training: bool = False  # whether that model was in training mode
    weights: Weights | None = None  # whose gradients are measured before it
    optimizer: torch.optim.Optimizer | None = None


class Step:
    """One run of the program, which need not be a training step. Its defaults are the class's, for speed."""

    run: Run | None = None  # once the observer has heard of it
    plan = _NO_PLAN
    name_feeds: Naming = tuple  # gives the arguments of a wrapped call
    is_reported = False  # the observer has been told that it finished
    is_dropped = False
    is_updated = False
    overflowed = False  # its scaled gradients did, which a loss scaler expects
    has_waited = False  # for a device
    scaler: torch.amp.GradScaler | None = None
    has_new_gradients = False  # a backward pass has run since they were last measured
    gradients_were_read = False  # by the program, since the last backward pass
    gradients_were_edited = False  # since they were measured, in some way other than clipping
    gradients: Gradients | None = None  # before clipping
    edited_gradients: Gradients | None = None
    saved_before_backward = -1  # how many of the tape's saved tensors; -1 before any backward pass
    made_earlier: dict[int, Made] = {}  # noqa: RUF012  # what the step made before its tape was restarted
    is_routine = True  # it has been healthy, and `calls` has all that it did
    known_totals: Totals = {}  # noqa: RUF012  # of tensors that were checked earlier, and may have changed since

    def __init__(self) -> None:
        self.tape = Tape()
        self.calls: list[Call] = []
        self.probes: list[Probe] = []
        self.nonfinite: list[Probe] = []
        self.unread: list[Probe] = []  # those that are still on a device
        self.probed: set[int] = set()  # the identities of Mades
        self.written: list[tuple[Edge, torch.Tensor]] = []  # to be probed at the next check

    def restart_tape(self) -> None:
        """Forget the calls so far, which were found healthy or have been reported."""
        self.made_earlier, self.tape = self.tape.made, Tape()
        self.probes, self.nonfinite, self.unread, self.probed = [], [], [], set()
        self.gradients = self.edited_gradients = None

    def add_model(self, model: Model, start: ModelStart | None = None) -> None:
        """Call before a model is called. `start` is for a call that has been made already."""
        if id(model.module) not in self.tape.models:
            start = start or model.start()
            self.tape.add_model(model, start)
            for buffer, _ in start.buffers:
                self.written.append((Edge.BUFFER, buffer))

    def probe(self, edge: Edge, entry: Entry | None, native: torch.Tensor) -> None:
        total = self.known_totals[id(native)] if id(native) in self.known_totals else total_of(native)
        if isinstance(total, bytes):
            total = total_of_bytes(total, native.dtype)
        if total is None:
            return
        made = self.tape.source_of(native)
        if made is not None:
            self.probed.add(id(made))
        probe = Probe(edge, entry, native if made is None else made, native.shape, total)
        self.probes.append(probe)
        if not isinstance(total, float):
            self.unread.append(probe)
            self.is_routine = False
        elif not math.isfinite(total):
            self.nonfinite.append(probe)
            self.is_routine = False

    def probe_batch(self, entry: Entry, arguments: Iterable[object]) -> None:
        """For a model's arguments, and the members of those that are containers. Activations are left out."""
        for argument in arguments:
            if isinstance(argument, torch.Tensor):
                if not argument.requires_grad and id(self.tape.source_of(argument)) not in self.probed:
                    self.probe(Edge.BATCH, entry, argument)
            elif isinstance(argument, _CONTAINERS):
                members = argument.values() if isinstance(argument, dict) else argument
                self.probe_batch(entry, filter(torch.is_tensor, islice(members, _MOST_MEMBERS)))

    def probe_gradients_of_inputs(self, entry: Entry) -> None:
        """For the tensors that take a gradient and are not weights, since this step made them."""
        for made in list(self.tape.made.values()):
            native = made()
            if native is not None and native.is_leaf and native.grad is not None and id(native) not in self.tape.leaves:
                self.probe(Edge.OUTPUT, entry, native.grad)
                self.is_routine = False

    def probe_what_remains(self, may_wait: bool) -> None:
        """Probe the buffers and other tensors that the step wrote, and those that it made and the program holds."""
        if self.written:
            written, self.written = self.written, []
            for edge, target in written:
                if may_wait or target.is_cpu:
                    self.probe(edge, None, target)
        tape, probed = self.tape, self.probed
        for made in tape.made.values():
            if type(made) is not Made or id(made) in probed or (native := made()) is None:
                continue
            base = base_of(native)
            if (base is None or id(base) in tape.made) and (may_wait or native.is_cpu):
                self.probe(Edge.KEPT, None, native)

    def read(self, others: Iterable[torch.Tensor] = ()) -> list[list[float]]:
        """Wait for the probes, and for any other numbers, whose values are returned."""
        unread, self.unread = self.unread, []
        natives: list[Number] = [*others, *(probe.total for probe in unread)]
        values = read_together(natives)  # type: ignore[arg-type]
        count = len(natives) - len(unread)
        for probe, (total,) in zip(unread, values[count:], strict=True):
            probe.total, self.has_waited = total, True
            if not math.isfinite(total):
                self.nonfinite.append(probe)
        return values[:count]

    def loss(self) -> float | None:
        """The sum over the step's backward passes. Call after `read`."""
        losses = [float(probe.total) for probe in self.probes if probe.edge is Edge.LOSS]
        return sum(losses) if losses else None

    def score(self) -> float | None:
        """The first scalar that a model or a loss function gave, for a run whose backward pass was not seen."""
        return next(
            (float(probe.total) for probe in self.probes if probe.edge is Edge.OUTPUT and not probe.shape), None
        )

    @property
    def has_nonfinite_results(self) -> bool:
        return any(probe.edge is not Edge.BATCH for probe in self.nonfinite)

    @property
    def has_nonfinite_gradients(self) -> bool:
        """As the optimizer gets them."""
        gradients = self.edited_gradients or self.gradients
        return gradients is not None and not gradients.finite
