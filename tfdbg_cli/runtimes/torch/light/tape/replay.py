"""Makes a step's calls again from the state that it began with, and then gives the job its own state back."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from itertools import groupby
from operator import attrgetter
from typing import Any

import torch

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.runtimes.torch.light.checks.edges import (
    LOCAL_EDGES,
    Checksum,
    Edge,
    Gradients,
    Probe,
    read_together,
    total_of,
)
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind, adds_hook
from tfdbg_cli.runtimes.torch.light.tape.models import Holder, Weights
from tfdbg_cli.runtimes.torch.light.tape.state import (
    CollectiveInReplay,
    HostRandomState,
    Journal,
    WriteGuard,
    overwrite,
    random_state,
    set_random_state,
)
from tfdbg_cli.runtimes.torch.light.tape.tape import Entry, Gradient, Made, tensors_within, thaw

Operand = Made | torch.Tensor
Caller = Callable[[Entry, tuple[Any, ...], dict[str, Any]], Any]  # makes an entry's call, with these arguments
Substitute = Callable[[Entry, Operand, torch.Tensor], torch.Tensor]


class Replay:
    """Enter it to go back to the step's start, and call `run`. On leaving, the job is as it was, unless `keep` is set.

    With `keep`, the job gets the replay's gradients and buffers, and the tensors that it holds get the replay's values.
    """

    def __init__(self, step: Step, weights: Weights) -> None:
        self.keep = False
        self.failure: str | None = None  # why it stopped before the end
        self.totals: dict[Probe, float] = {}  # what each of the step's probes gives in the replay
        self.gradients: Gradients | None = None  # measured at the point where the step's were
        self._step, self._tape, self._weights = step, step.tape, weights
        self._values: dict[int, torch.Tensor] = {}  # by the identity of an operand
        self._journal = Journal()
        self._undo = ExitStack()

    def __enter__(self) -> "Replay":
        tape, undo = self._tape, self._undo
        torch.clear_autocast_cache()
        undo.callback(set_random_state, random_state())
        undo.callback(HostRandomState().restore)
        for entry in tape.entries:
            if entry.random:
                undo.callback(set_random_state, [(generator, generator.get_state()) for generator, _ in entry.random])
        for holders, copies in reversed(tape.holders):
            for holder, copy in zip(holders, copies, strict=True):
                undo.callback(_refill, holder, dict(holder))
                _refill(holder, {key: _own_copy(key, member) for key, member in copy.items()})
        undo.callback(self._restore_tensors)
        for native, content in reversed(tape.saved):
            self._journal.save(native)
            overwrite(native, content)
        if tape.has(CallKind.BACKWARD):
            undo.callback(self._restore_gradients, [weight.grad for weight in self._weights.natives])
            for weight in self._weights.natives:
                weight.grad = None
        for model in tape.models.values():
            for replica in model.replicas:  # its own `forward` would broadcast buffers, and all-reduce gradients
                vars(replica)["forward"] = replica.module.__call__
        if tape.host_random:
            tape.host_random.restore()
        return self

    def __exit__(self, *exception: object) -> None:
        self._undo.close()

    def run(
        self, call: Caller, substitute: Substitute | None = None, after_backward: Callable[[], None] | None = None
    ) -> None:
        """`after_backward` follows the last backward pass, and may call a collective."""
        entries, position, guard = self._tape.entries, 0, self._guard()
        last_backward = self._tape.last(CallKind.BACKWARD)
        probes: defaultdict[Entry | None, list[Probe]] = defaultdict(list)
        for probe in self._step.probes:
            probes[probe.entry].append(probe)
        try:
            for modes, group in groupby(entries, attrgetter("modes")):
                with modes.entered():
                    for entry in group:
                        self._measure_gradients(position)
                        with guard:
                            self._call(entry, call, substitute)
                        self._probe(probes[entry])
                        position += 1
                        if after_backward and entry is last_backward:
                            after_backward()
        except CollectiveInReplay as collective:
            self.failure = f"one rank cannot repeat {collective} alone"
        except Exception as error:
            self.failure = f"it raised {describe_exception(error)}"
        else:
            self._measure_gradients(position)
            self._probe(probes[None])

    def value_of(self, operand: Operand) -> torch.Tensor | None:
        if isinstance(operand, Made):
            value = self._values.get(id(operand))
            return operand() if value is None else value
        if operand.grad_fn is None:
            return operand
        # It came from a graph that is not on the tape, and that the real backward pass may have freed.
        if id(operand) not in self._values:
            with unobserved():
                self._values[id(operand)] = operand.detach().requires_grad_()
        return self._values[id(operand)]

    def pairs(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """Each tensor of the real step that the program still holds, with the replay's."""
        for made in list(self._tape.made.values()):
            real, again = made(), self._values.get(id(made))
            if type(made) is not Made or real is None or again is None or real is again:
                continue
            if (real.shape, real.dtype, real.layout) == (again.shape, again.dtype, torch.strided):
                yield real, again

    def release_values(self) -> None:
        """Let go of the replay's tensors, first giving their values to the program if they are to be kept."""
        if self.keep:
            for real, again in self.pairs():
                overwrite(real, again)
        self._values = {}

    def _guard(self) -> Any:
        # The compiler does not run under a dispatch mode, and FSDP needs its collectives.
        return nullcontext() if self._tape.has_compiled_code or self._weights.is_sharded else WriteGuard(self._journal)

    def _call(self, entry: Entry, call: Caller, substitute: Substitute | None) -> None:
        callee = entry.callee
        if callee.kind is CallKind.COLLECTIVE or (adds_hook(callee) and not isinstance(entry.args[0], Made)):
            return

        def resolve(operand: Operand) -> torch.Tensor | None:
            native = self.value_of(operand)
            return substitute(entry, operand, native) if substitute and native is not None else native

        args, kwargs = thaw((entry.args, entry.kwargs), resolve)
        if callee.kind is CallKind.WRITES and callee.name != "grad" and args:
            for target in tensors_in(entry.args[0]):
                self._journal.save(target)
        if entry.random:
            set_random_state(entry.random)
        if entry.model and entry.model.module.training != entry.training:
            entry.model.module.train(entry.training)
        if entry.outputs and type(entry.outputs[0]) is Gradient and callee.name == "grad" and args[0].grad is None:
            args[0].grad = torch.zeros_like(args[0])  # the real step began with zeros where the replay has None
        if entry.outputs is None:
            with _ignoring_errors():
                call(entry, args, kwargs)
            return
        result = call(entry, args, kwargs)
        self._values |= zip(map(id, entry.outputs), tensors_within(result), strict=False)
        if entry.model:
            self._values |= {id(made): holder[key] for holder, key, made in entry.stored if key in holder}

    def _probe(self, probes: Sequence[Probe]) -> None:
        with unobserved():
            for probe in probes:
                source = probe.source
                native = self._values.get(id(source)) if isinstance(source, Made) else source
                if native is not None and (total := total_of(native)) is not None:
                    self.totals[probe] = total if isinstance(total, float) else float(total)

    def _measure_gradients(self, position: int) -> None:
        real = self._step.gradients
        if real is not None and real.position == position:
            with unobserved():
                self.gradients = Gradients(self._weights.natives, self._weights.names, position)
                (self.gradients.norms,) = read_together([self.gradients.vector])

    def _restore_tensors(self) -> None:
        self.release_values()
        self._journal.restore([native for native, _ in self._tape.saved] if self.keep else ())

    def _restore_gradients(self, gradients: Sequence[torch.Tensor | None]) -> None:
        if not self.keep:
            for weight, gradient in zip(self._weights.natives, gradients, strict=True):
                weight.grad = gradient

    def difference(self, is_alone: bool) -> str | None:
        """The first thing that came out differently in the replay, in words.

        Gradients are compared only if the step `is_alone`, since other ranks add theirs.
        """
        for probe in self._step.probes:
            again = self.totals.get(probe)
            is_comparable = is_alone or probe.edge in LOCAL_EDGES
            if again is not None and is_comparable and not _same(float(probe.total), again):
                if isinstance(probe.total, Checksum) or isinstance(again, Checksum):
                    return f"{probe.describe()} has other values in the replay"
                what = "the loss" if probe.edge is Edge.LOSS else f"the sum of {probe.describe()}"
                return f"{what} was {probe.total:.9g}, and is {again:.9g} in the replay"
        real, again_gradients = self._step.gradients, self.gradients
        if is_alone and real and again_gradients:
            norms = dict(zip(again_gradients.names, again_gradients.norms or (), strict=True))
            for name, weight, norm in zip(real.names, real.weights, real.norms or (), strict=False):
                is_left_over = name not in norms and id(weight) in self._tape.leaves  # from an earlier step
                if not is_left_over and not _same(norm, again := norms.get(name, 0.0)):
                    return f"the norm of {name}.grad was {norm:.9g}, and is {again:.9g} in the replay"
        return None


@contextmanager
def _ignoring_errors() -> Iterator[None]:
    """For a call that raised in the real step too."""
    try:
        yield
    except CollectiveInReplay:
        raise
    except Exception:
        pass


def _same(first: float, second: float) -> bool:
    return first == second or (math.isnan(first) and math.isnan(second))


def _refill(holder: Holder, content: Holder) -> None:
    holder.clear()
    holder.update(content)


_MODULE_OWN = frozenset(vars(torch.nn.Module()))


def _own_copy(key: object, member: object) -> object:
    """A module's own lists and dictionaries are copied, so that what the replay adds to them is dropped with it."""
    is_container = type(member) in (list, dict, set) and isinstance(key, str) and key not in _MODULE_OWN
    return member.copy() if is_container else member  # type: ignore[attr-defined]


def call_natively(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return None if entry.callee.kind is CallKind.READS_OUT else entry.function(*args, **kwargs)
