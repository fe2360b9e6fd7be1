"""Follows each weight: where it was made and cast, which optimizer holds it, and what was loaded into it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from weakref import ref

import torch
from torch.utils.weak import WeakIdKeyDictionary

from tfdbg_cli.runtimes.torch.capture.names import is_readable
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StorageState, StorageTable, TorchTensor
from tfdbg_cli.trace.facts import OptimizerFacts, WeightFacts
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.source import Stack


@dataclass
class _Record:
    owner: ref[torch.nn.Module] | None = None
    made_at: Stack | None = None
    cast_at: Stack | None = None
    optimizer: OptimizerFacts | None = None  # kept after the program has dropped it
    earlier_optimizer: OptimizerFacts | None = None
    in_eval_mode: bool = False  # at the last backward pass
    missed_by: Stack | None = None
    is_left_out_on_purpose: bool = False


class Weights:
    """It keeps no weight, module or optimizer alive.

    Whether a weight is initial is noted on its storage, so that a weight that is given other memory ceases to be.
    """

    def __init__(self, storages: StorageTable) -> None:
        self._storages = storages
        self._records = WeakIdKeyDictionary()  # a _Record for each weight
        self.optimizers = WeakIdKeyDictionary()  # the OptimizerFacts of each optimizer
        self._with_gradients: dict[int, StorageState] = {}  # by identity
        self._last_optimizer: OptimizerFacts | None = None
        self._index: dict[tuple[int, Layout], ref[torch.Tensor]] | None = None

    def registering(self, module: torch.nn.Module, name: str, weight: object) -> None:
        # A weight that takes another's place was loaded or tied, and one that is known already is shared.
        if is_readable(weight) and weight not in self._records:
            self._records[weight] = _Record(ref(module), capture_stack(), earlier_optimizer=self._last_optimizer)
            storage = self._storage(weight)
            storage.is_initial = getattr(module, name, None) is None and weight.untyped_storage().resizable()
            storage.is_initial &= storage.arrival is None

    def optimizer_made(self, optimizer: torch.optim.Optimizer) -> OptimizerFacts:
        self._last_optimizer = self.optimizers[optimizer] = OptimizerFacts(capture_stack())
        return self._last_optimizer

    def add(self, weights: Iterable[torch.Tensor]) -> None:
        """Know these too. A copy of a module registers no weights, and a plain tensor belongs to no module."""
        for weight in weights:
            if is_readable(weight) and weight not in self._records:
                self._records[weight] = _Record()
                if not isinstance(weight, torch.nn.Parameter):
                    self._storage(weight).is_initial = self._storage(weight).arrival is None

    def note_holder(self, optimizer: torch.optim.Optimizer, facts: OptimizerFacts) -> None:
        held = list(filter(is_readable, weights_of(optimizer)))
        self.add(held)
        for weight in held:
            self._records[weight].optimizer = facts

    def backward_ended(self, leaves: Iterable[torch.Tensor]) -> None:
        self._with_gradients = {id(storage): storage for storage in map(self._storage, filter(is_readable, leaves))}
        for record in self._records.values():
            owner = record.owner() if record.owner else None
            record.in_eval_mode = owner is not None and not owner.training

    def overwritten(self, natives: Iterable[torch.Tensor], is_copy: bool) -> None:
        """Any other write to a weight that has no gradient is taken for a part of its initialisation."""
        for storage in map(self._storage, filter(is_readable, natives)):
            if is_copy or id(storage) in self._with_gradients:
                storage.is_initial = False

    def before_conversion(self, module: torch.nn.Module) -> list[tuple[torch.Tensor, torch.dtype, bool]]:
        weights = filter(is_readable, module.parameters(recurse=False))
        return [(weight, weight.dtype, self._storage(weight).is_initial) for weight in weights]

    def after_conversion(self, before: Iterable[tuple[torch.Tensor, torch.dtype, bool]]) -> None:
        """`Module.to` gives a weight new memory, with the same numbers."""
        for weight, dtype, was_initial in before:
            if is_readable(weight) and (record := self._records.get(weight)):
                self._storage(weight).is_initial = was_initial
                if weight.dtype != dtype:
                    record.cast_at = capture_stack()

    def before_load(self, module: torch.nn.Module, saved: Mapping[str, object]) -> list[torch.Tensor]:
        """The initial weights that the state dict would copy onto themselves, as after `own_state.update(...)`."""
        return [
            weight
            for key, weight in module.named_parameters(remove_duplicate=False)
            if is_readable(weight)
            and is_readable(source := saved.get(key))
            and self._storage(source) is self._storage(weight)
            and self._storage(weight).is_initial
        ]

    def after_load(self, module: torch.nn.Module, own: Iterable[torch.Tensor]) -> None:
        """A weight that is still initial was missed: copying into it, under any of its keys, would have ended that."""
        for weight in own:
            self._storage(weight).is_initial = True
        weights = [weight for weight in module.parameters() if is_readable(weight)]
        missed = [weight for weight in weights if self._storage(weight).is_initial]
        loaded = [weight for weight in weights if not self._storage(weight).is_initial]
        loads_adapters = any(weight.requires_grad for weight in loaded) and not any(
            weight.requires_grad for weight in missed
        )
        # An adapter starts with a matrix of zeros, so that it changes nothing until it is trained.
        has_new_adapters = bool(loaded) and any(weight.ndim > 1 and not weight.any() for weight in missed)
        stack = capture_stack()
        for weight in missed:
            record = self._records.setdefault(weight, _Record())
            record.missed_by, record.is_left_out_on_purpose = stack, loads_adapters or has_new_adapters

    def refresh(self) -> None:
        """Call when weights may have moved, or joined an optimizer."""
        self._index = None

    def describe(self, tensor: Tensor) -> WeightFacts | None:
        if not isinstance(tensor, TorchTensor):
            return None
        if self._index is None:
            self._index = self._make_index()
        reference = self._index.get((id(tensor.storage), tensor.layout))
        weight = reference() if reference else None
        if weight is None:
            return None
        record: _Record = self._records[weight]
        return WeightFacts(
            trainable=weight.requires_grad,
            is_initial=tensor.storage.is_initial,
            is_parameter=isinstance(weight, torch.nn.Parameter),
            is_unregistered=tensor.storage.is_guessed and record.owner is not None,
            made_at=record.made_at,
            cast_at=record.cast_at,
            in_eval_mode=record.in_eval_mode,
            optimizer=record.optimizer,
            earlier_optimizer=record.earlier_optimizer,
            missed_by=record.missed_by,
            is_left_out_on_purpose=record.is_left_out_on_purpose,
        )

    def _make_index(self) -> dict[tuple[int, Layout], ref[torch.Tensor]]:
        for optimizer, facts in sorted(self.optimizers.items(), key=lambda pair: pair[1].steps):
            self.note_holder(optimizer, facts)
        index = {}
        for weight in filter(is_readable, list(self._records)):
            storage, layout = self._storages.locate(weight)
            index[id(storage), layout] = ref(weight)
        return index

    def _storage(self, native: torch.Tensor) -> StorageState:
        return self._storages.locate(native)[0]


def weights_of(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    return [weight for group in optimizer.param_groups for weight in group["params"]]
