"""A step that is held before its update, and what the debugger can do with it."""

import math
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import torch

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.torch.capture.names import variable_name
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.light.checks.edges import Gradients, read_together
from tfdbg_cli.runtimes.torch.light.checks.step import Step
from tfdbg_cli.runtimes.torch.light.tape.calls import CallKind
from tfdbg_cli.runtimes.torch.light.tape.models import Weights
from tfdbg_cli.runtimes.torch.light.tape.replay import Operand, Replay, call_natively
from tfdbg_cli.runtimes.torch.light.tape.state import overwrite
from tfdbg_cli.runtimes.torch.light.tape.tape import Entry, Made
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.health import total_norm

Change = Callable[[str, torch.Tensor], torch.Tensor]

_MODEL_CALLS = (CallKind.MODEL, CallKind.COMPILED)


@dataclass
class Trial:
    """What a replay gave, with one entry for each backward pass. With no backward pass, `losses` has the outputs."""

    losses: list[torch.Tensor] = field(default_factory=list)
    grad_norms: list[float] = field(default_factory=list)  # of that pass's own gradients, before clipping


@dataclass
class _Input:
    """A tensor that does not depend on the weights."""

    name: str
    native: torch.Tensor
    micro_batch: int


class PendingStep:
    """The PendingUpdate of a light step."""

    def __init__(self, step: Step, weights: Weights, retry_refusal: str | None, is_shared: bool) -> None:
        self.retry_refusal, self.is_shared = retry_refusal, is_shared
        self.on_restart: Callable[[], None] | None = None
        self.before_sharing: Callable[[], None] | None = None
        self.is_dropped = False
        self.is_replaying = False  # the program is stopped in the middle of a second pass
        self._step, self._weights = step, weights

    def drop(self) -> None:
        self.is_dropped = True

    def undo_step(self) -> None:
        """Carry out `drop`, once the stop is over."""
        step, tape = self._step, self._step.tape
        buffers = {id(holder) for model in tape.models.values() for holder in model.buffers}
        restored = set()
        for holders, copies in reversed(tape.holders):
            for holder, copy in zip(holders, copies, strict=True):
                if id(holder) in buffers:
                    holder.update(copy)
                    restored |= set(map(id, copy.values()))
        # What was written after the backward pass, and has a weight's shape, is the state of a hand-written optimizer.
        shapes = {weight.shape for weight in self._weights.natives if weight.ndim}
        for index, (native, content) in reversed(list(enumerate(tape.saved))):
            if id(native) in restored or (0 <= step.saved_before_backward <= index and native.shape in shapes):
                overwrite(native, content)
        for weight in self._weights.natives:
            if weight.grad is not None:
                with torch.no_grad():
                    weight.grad.zero_()

    @property
    def batch(self) -> list[tuple[str, torch.Tensor]]:
        """The step's data as its models and its loss get it, with the models' arguments first."""
        return [(found.name, found.native) for found in self._inputs.values()]

    @property
    def micro_batch(self) -> dict[str, int]:
        """How many backward passes came before the first use of each tensor of the batch."""
        return {found.name: found.micro_batch for found in self._inputs.values()}

    def trial(self, change: Change | None = None, backward: bool = True) -> Trial:
        """Run the step again, untraced, with `change` applied to each tensor of the batch. Nothing of it is kept."""
        trial, (inputs, readers), changed = Trial(), self._data, {}
        weights, trains = self._weights, self._step.tape.has(CallKind.BACKWARD)

        def substitute(entry: Entry, operand: Operand, native: torch.Tensor) -> torch.Tensor:
            if change is None or entry not in readers or id(operand) not in inputs:
                return native
            if id(operand) not in changed:
                changed[id(operand)] = change(inputs[id(operand)].name, native)
            return changed[id(operand)]

        def call(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            kind = entry.callee.kind
            if kind is CallKind.SCALES_GRADIENTS:
                return torch.ones(())
            if kind is not CallKind.BACKWARD or entry.callee.name == "grad":
                result = call_natively(entry, args, kwargs)
                if kind is CallKind.MODEL and not trains:
                    trial.losses += tensors_in(result)[:1]
                return result
            trial.losses.append(tensors_in(args[0] if args else kwargs.get("tensors"))[0].detach())
            if backward:
                for weight in weights.natives:
                    weight.grad = None
                call_natively(entry, args, kwargs)
                (norms,) = read_together([Gradients(weights.natives, weights.names, 0).vector])
                trial.grad_norms.append(total_norm(norms) if norms else math.nan)
            return None

        self._replay(call, substitute, allow_failure=not backward)
        return trial

    def _replay(self, call: Any, substitute: Any, allow_failure: bool = False) -> None:
        if self.is_replaying:
            raise Unsupported("The step cannot be tried in the middle of a retry. Go on to its end first.")
        if self._step.tape.lost or self._weights.is_sharded:
            raise Unsupported(self.retry_refusal or "This step cannot be run again.")
        with Replay(self._step, self._weights) as replay:
            replay.run(call, substitute)
        if replay.failure and not allow_failure:
            raise Unsupported(f"The step could not be run again: {replay.failure}.")

    @cached_property
    def _weighted(self) -> tuple[set[Entry], set[int]]:
        """The calls that depend on a weight, and the identities of the operands that do."""
        entries, operands = set(), set(self._weights.identities)
        for entry in self._step.tape.entries:
            if entry.callee.kind in _MODEL_CALLS or any(id(operand) in operands for operand in entry.operands()):
                entries.add(entry)
                operands.update(map(id, entry.outputs or ()))
                if entry.model and entry.outputs is not None:
                    operands.update(id(made) for _, _, made in entry.stored)
        return entries, operands

    @property
    def _inputs(self) -> dict[int, _Input]:
        """By the operand's identity."""
        return self._data[0]

    @cached_property
    def _data(self) -> tuple[dict[int, _Input], set[Entry]]:
        """The batch, and the calls that read it.

        These are the calls that depend on a weight, and those by which the loss works on its data first. A trial must
        change the rows before a call such as `(1 / weights).mean()` has merged them.
        """
        entries, reads = self._step.tape.entries, self._read_data()
        kinds = [entry.callee.kind for entry in entries]
        last = max((index for index, kind in enumerate(kinds) if kind is CallKind.BACKWARD), default=len(entries))
        readers = self._weighted[0].intersection(entries[:last])
        in_loss, is_in_loss = set(), False  # the calls between a model's call and the backward pass
        for entry, kind in zip(entries, kinds, strict=True):
            is_in_loss = kind in _MODEL_CALLS or (is_in_loss and kind is not CallKind.BACKWARD)
            if is_in_loss:
                in_loss.add(entry)
        beside_weights = {identity for entry in readers for identity in reads[entry]}
        wanted: dict[int, torch.Tensor] = {}
        derived: set[int] = set()
        for entry in reversed(entries):
            operands = [found.native for found in reads[entry].values()]
            for made in entry.outputs or ():
                if (native := wanted.get(id(made))) is None or id(made) in reads[entry] or not operands:
                    continue
                is_elementwise = any(operand.shape == native.shape for operand in operands)
                if native.numel() == 1 or (is_elementwise and (entry in in_loss or id(made) not in beside_weights)):
                    readers.add(entry)
                    derived.add(id(made))
            if entry in readers:
                wanted |= {identity: found.native for identity, found in reads[entry].items()}
        inputs: dict[int, _Input] = {}
        unique = UniqueNames().claim
        for entry in filter(readers.__contains__, entries):
            for identity, found in reads[entry].items():
                if found.native.ndim and identity not in derived and identity not in inputs:
                    inputs[identity] = replace(found, name=unique(found.name))
        return inputs, readers | self._weighted[0]

    def _read_data(self) -> defaultdict[Entry, dict[int, _Input]]:
        """Each call's operands that depend on no weight. This takes a replay, since the program has let go of some."""
        weighted, passes = self._weighted[1], 0
        makers = {
            id(made): entry.callee.name.strip("_") for entry in self._step.tape.entries for made in entry.outputs or ()
        }
        reads: defaultdict[Entry, dict[int, _Input]] = defaultdict(dict)
        unnamed: list[tuple[Operand, torch.Tensor]] = []

        def note(entry: Entry, operand: Operand, native: torch.Tensor) -> torch.Tensor:
            if id(operand) not in weighted and entry.callee.kind is not CallKind.READS_OUT:
                unnamed.append((operand, native))
            return native

        def call(entry: Entry, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
            nonlocal passes
            names = {id(native): name for name, native in entry.named_arguments(args, kwargs)}
            for operand, native in unnamed:
                real = operand() if isinstance(operand, Made) else operand
                name = names.get(id(native)) or (real is not None and variable_name(real))
                name = name or makers.get(id(operand)) or "tensor"
                reads[entry][id(operand)] = _Input(name, native.detach() if real is None else real, passes)
            unnamed.clear()
            passes += entry.callee.kind is CallKind.BACKWARD
            return call_natively(entry, args, kwargs)

        self._replay(call, note)
        return reads
