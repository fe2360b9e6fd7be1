"""The Tensor that each operand stands for: made in this run, changed through a view, or stored before it."""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import torch

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.links import nonfinite_ancestry
from tfdbg_cli.runtimes.torch.capture import devices
from tfdbg_cli.runtimes.torch.capture.names import variable_name
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StorageState, StorageTable, TorchTensor
from tfdbg_cli.runtimes.torch.internals import is_view
from tfdbg_cli.runtimes.torch.training.optimizer_step import OptimizerStep
from tfdbg_cli.trace.model import Alias, Mark, Role, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import all_finite

_STORING_KINDS = {OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.CAST, *MOVING_KINDS}


class Operands:
    """Finds or makes the Tensor that a native holds now, and names those that no op of this run made."""

    def __init__(self, builder: RunBuilder, optimizer_step: OptimizerStep) -> None:
        self.builder = builder
        self.uses_accelerator = False  # whether any tensor so far was on one
        self.storages = StorageTable()
        self._written_weights: dict[tuple[int, int], TorchTensor] = {}  # the newest version of each
        self.optimizer_step = optimizer_step

    def tensor(self, native: torch.Tensor) -> TorchTensor:
        storage, layout = self.storages.locate(native)
        return storage.current.get(layout) or self.add_unseen(native, storage, layout)

    def add_unseen(self, native: torch.Tensor, storage: StorageState, layout: Layout) -> TorchTensor:
        """A Tensor for a layout that has none: it is read for the first time, or was written through a view."""
        last, aliases = storage.history(layout) if storage.current else (None, [])
        if not aliases:
            name, role = (storage.names or {}).get(layout) or self._name(native, storage, layout)
            return self._store(TorchTensor(self.builder.unique(name), role, storage, layout), native)
        if last:
            tensor = TorchTensor(last.name, last.role, storage, layout)
            tensor.version, tensor.gradient_of = last.version + 1, last.gradient_of
        else:
            name, _ = (storage.names or {}).get(layout) or (aliases[-1].tensor.name + ".view", None)
            tensor = TorchTensor(self.builder.unique(name), Role.COMPUTED, storage, layout)
        tensor.aliases = aliases
        if storage.links and not last and (link := storage.link(layout)):
            tensor.aliases = [*aliases, link.alias(tensor)]
        storage.current[layout], tensor.write = tensor, tensor.overwrite
        self.builder.run.tensors.append(tensor)
        if storage.uninitialised:
            self.mark_if_uninitialised(tensor, native, tensor.sources())
        self.builder.look(tensor, native)
        return tensor

    def _store(self, tensor: TorchTensor, native: torch.Tensor, now: bool = True) -> TorchTensor:
        storage = tensor.storage
        storage.current[tensor.layout] = tensor
        if self.builder.reporting:
            tensor.write = tensor.overwrite
        link = storage.link(tensor.layout) if storage.links else None
        if storage.uninitialised and not link:
            self.mark_if_uninitialised(tensor, native, ())
        in_optimizer = self.optimizer_step.optimizer is not None
        if in_optimizer and storage.was_finite and not native.requires_grad and storage.is_weight:
            tensor.finite = True  # an optimizer's state, which nothing else writes to
        self.uses_accelerator |= devices.is_on_accelerator(native)
        self.builder.stored(tensor, native if now or link else None, link)
        return tensor

    def mark_if_uninitialised(self, tensor: Tensor, native: torch.Tensor, sources: Iterable[Tensor]) -> None:
        """For memory from `empty` that was only moved, or written in part: a NaN in it may be left-over bytes."""
        can_be_nan = native.dtype.is_floating_point or native.dtype.is_complex
        if (
            can_be_nan
            and all(source.finite is not False for source in sources)
            and not self.builder.reader.finite(native)
        ):
            tensor.marks |= Mark.UNINITIALISED

    def _name(self, native: torch.Tensor, storage: StorageState, layout: Layout) -> tuple[str, Role]:
        if (optimizer := self.optimizer_step.optimizer) is not None:
            self._name_optimizer_state(optimizer)
            if known := (storage.names or {}).get(layout):
                return known
        if storage.is_weight and storage.names:
            return next(iter(storage.names.values()))[0] + ".view", Role.WEIGHT
        is_weight = native.requires_grad and native.is_leaf
        named = (
            variable_name(native) or ("parameter" if is_weight else "tensor"),
            Role.WEIGHT if is_weight else Role.FEED,
        )
        storage.names = {layout: named}
        storage.is_weight, storage.is_guessed = is_weight, True
        return named

    def _name_optimizer_state(self, optimizer: torch.optim.Optimizer) -> None:
        for weight, state in optimizer.state.items():
            if isinstance(weight, torch.Tensor) and isinstance(state, dict):
                for key, native in state.items():
                    if isinstance(native, torch.Tensor):
                        self.name(native, f"{self.name_of(weight)}.{key}", Role.WEIGHT)

    def name_of(self, weight: torch.Tensor) -> str:
        storage, layout = self.storages.locate(weight)
        known = (storage.names or {}).get(layout)
        return known[0] if known else "parameter"

    def name(self, native: torch.Tensor, name: str, role: Role) -> None:
        """Say what later runs are to call a stored tensor."""
        storage, layout = self.storages.locate(native)
        if storage.names is None:
            storage.names = {}
        storage.names[layout] = name, role
        storage.is_weight |= role is Role.WEIGHT

    def name_saved_tensors(self) -> None:
        """Let the tensors that autograd saved keep their names in a backward pass that is a later run."""
        for storage in self.storages:
            if storage.is_weight:
                continue
            for layout, tensor in storage.current.items():
                name = f"{tensor.name}.saved" if tensor.producer else tensor.name
                storage.names, storage.is_guessed = {layout: (name, Role.FEED), **(storage.names or {})}, True

    def declare(self, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """Add an argument or a weight of the coming call. It is checked now if the run has started, else at start."""
        storage, layout = self.storages.locate(native)
        earlier = storage.current.get(layout)
        is_known = role is Role.WEIGHT and not storage.is_guessed and layout in (storage.names or ())
        if is_known and storage.names:
            name = storage.names[layout][0]
        elif role is Role.WEIGHT:
            self.name(native, name, role)
            storage.is_guessed = False
        if earlier is None and storage.current:
            earlier = self.add_unseen(native, storage, layout)
        if earlier is None:
            tensor = TorchTensor(self.builder.unique(name), role, storage, layout)
            return self._store(tensor, native, now=self.builder.started)
        if is_known or earlier.name == name or (role is Role.FEED and (storage.is_weight or earlier.role is role)):
            return earlier
        return self._rename(earlier, native, name, role)

    def as_weight(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """A tensor that the program made and then set to require a gradient is a weight, though no module has it."""
        tensor.may_be_weight = False
        if not native.is_leaf or is_view(native) or tensor.storage.is_weight:
            return tensor
        return self._rename(tensor, native, *self._name(native, tensor.storage, tensor.layout))

    def overwritten(self, storage: StorageState, layout: Layout) -> Tensor | None:
        """What an op that does not read its target has written over, for its name and version."""
        if layout in (storage.outdated or ()) and storage.outdated:
            return storage.outdated[layout][0]
        named = (storage.names or {}).get(layout)
        return TorchTensor(*named, storage, layout) if named else None

    def _rename(self, earlier: TorchTensor, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """Turn a tensor that an earlier op of this run made into a feed or a weight."""
        tensor = TorchTensor(self.builder.unique(name), role, earlier.storage, earlier.layout)
        tensor.finite, tensor.stats = earlier.finite, earlier.stats
        tensor.cached_value, tensor.marks = earlier.cached_value, earlier.marks
        # A weight that was only filled or copied is itself to blame for what it holds.
        producers = (ancestor.producer for ancestor in nonfinite_ancestry([earlier]))
        if role is Role.FEED or any(producer and producer.node.kind not in _STORING_KINDS for producer in producers):
            tensor.aliases = [Alias(earlier)]
        earlier.successor = earlier.storage.current[earlier.layout] = tensor
        tensor.write = tensor.overwrite
        self.builder.stored(tensor, native)
        return tensor

    def note_weight_written(self, tensor: TorchTensor) -> None:
        self._written_weights[tensor.storage.key, tensor.layout[2]] = tensor

    def take_written_weights(self) -> list[TorchTensor]:
        """The weights that were written in place since the last call, and still hold what was written."""
        written, self._written_weights = self._written_weights, {}
        return [tensor for tensor in written.values() if tensor.is_current()]

    def note_untraced_update(self, weights: Iterable[torch.Tensor]) -> None:
        """Give a new version to weights that were written unwatched, and are known to be finite."""
        for storage, layout in map(self.storages.locate, weights):
            if old := storage.current.get(layout):
                tensor = TorchTensor(old.name, Role.WEIGHT, storage, layout)
                tensor.version, tensor.finite, old.write = old.version + 1, True, None
                storage.forget()
                storage.current[layout] = tensor
            else:
                storage.forget()

    def recheck(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """The same tensor, or a new one if a write through numpy or on another thread made it non-finite."""
        if not (tensor.finite and native.is_floating_point()) or self.builder.reader.finite(native):
            return tensor
        if not tensor.is_current() or tensor.storage.is_padded:
            return tensor
        tensor.storage.forget()
        return self.add_unseen(native, tensor.storage, tensor.layout)


@lru_cache(maxsize=1024, typed=True)
def constant(number: bool | int | float | complex) -> Tensor:
    value = np.asarray(float(number) if isinstance(number, int) and abs(number) >= 1 << 63 else number)
    tensor = Tensor.of(repr(number), value, Role.CONSTANT)
    tensor.finite = all_finite(value)
    return tensor
