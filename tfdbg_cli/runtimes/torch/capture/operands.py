"""The Tensor that each operand stands for: made in this run, changed through a view, or stored before it."""

from collections.abc import Iterable
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch

from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.links import nonfinite_ancestry
from tfdbg_cli.runtimes.torch.capture.devices import Checks
from tfdbg_cli.runtimes.torch.capture.names import variable_name
from tfdbg_cli.runtimes.torch.capture.storage import Layout, StorageState, StorageTable, TorchTensor
from tfdbg_cli.trace.model import Alias, Mark, Role, Tensor
from tfdbg_cli.trace.op_kind import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import all_finite

_ONLY_STORE = {OpKind.CONSTANT, OpKind.UNINITIALISED, OpKind.CAST, *MOVING_KINDS}


class Operands:
    def __init__(self, builder: RunBuilder, checks: Checks) -> None:
        self.builder = builder
        self.checks = checks
        self.storages = StorageTable()
        self.written_weights: dict[tuple[int, int], TorchTensor] = {}  # the newest version of each
        self.optimizer: Any = None  # while it steps

    def tensor(self, native: torch.Tensor) -> TorchTensor:
        memory, layout = self.storages.locate(native)
        return memory.current.get(layout) or self.unseen(native, memory, layout)

    def unseen(self, native: torch.Tensor, memory: StorageState, layout: Layout) -> TorchTensor:
        last, aliases = memory.history(layout) if memory.current else (None, [])
        if not aliases:
            name, role = (memory.names or {}).get(layout) or self._name(native, memory, layout)
            return self._store(TorchTensor(self.builder.unique(name), role, memory, layout), native)
        if last:
            tensor = TorchTensor(last.name, last.role, memory, layout)
            tensor.version, tensor.gradient_of = last.version + 1, last.gradient_of
        else:
            name, _ = (memory.names or {}).get(layout) or (aliases[-1].tensor.name + ".view", None)
            tensor = TorchTensor(self.builder.unique(name), Role.COMPUTED, memory, layout)
        tensor.aliases = aliases
        if memory.links and not last and (link := memory.link(layout)):
            tensor.aliases = [*aliases, link.alias(tensor)]
        memory.current[layout], tensor.write = tensor, tensor.overwrite
        self.builder.run.tensors.append(tensor)
        if memory.uninitialised:
            self.mark_if_uninitialised(tensor, native, tensor.sources())
        self.checks.submit([(tensor, native)], partial(self.builder.look, tensor))
        return tensor

    def _store(self, tensor: TorchTensor, native: torch.Tensor, now: bool = True) -> TorchTensor:
        memory = tensor.memory
        memory.current[tensor.layout] = tensor
        if self.builder.reporting:
            tensor.write = tensor.overwrite
        link = memory.link(tensor.layout) if memory.links else None
        if memory.uninitialised and not link:
            self.mark_if_uninitialised(tensor, native, ())
        if self.optimizer is not None and memory.was_finite and not native.requires_grad and memory.is_weight:
            tensor.finite = True  # an optimizer's state, which nothing else writes to
        if now or link:
            self.checks.submit([(tensor, native)], lambda held: self.builder.stored(tensor, held, link))
        else:
            self.builder.stored(tensor, None)
        return tensor

    def mark_if_uninitialised(self, tensor: Tensor, native: torch.Tensor, sources: Iterable[Tensor]) -> None:
        """For memory from `empty`, which has only been moved or written in part: a NaN in it may be litter."""
        self.checks.flush()
        can_be_nan = native.dtype.is_floating_point or native.dtype.is_complex
        if can_be_nan and all(each.finite is not False for each in sources) and not self.builder.reader.finite(native):
            tensor.marks |= Mark.UNINITIALISED

    def _name(self, native: torch.Tensor, memory: StorageState, layout: Layout) -> tuple[str, Role]:
        if self.optimizer is not None:
            self._name_optimizer_state()
            if known := (memory.names or {}).get(layout):
                return known
        if memory.is_weight and memory.names:
            return next(iter(memory.names.values()))[0] + ".view", Role.WEIGHT
        is_weight = native.requires_grad and native.is_leaf
        named = (
            variable_name(native) or ("parameter" if is_weight else "tensor"),
            Role.WEIGHT if is_weight else Role.FEED,
        )
        memory.names = {layout: named}
        memory.is_weight, memory.is_guessed = is_weight, True
        return named

    def _name_optimizer_state(self) -> None:
        for weight, state in self.optimizer.state.items():
            if isinstance(weight, torch.Tensor) and isinstance(state, dict):
                for key, native in state.items():
                    if isinstance(native, torch.Tensor):
                        self.name(native, f"{self.name_of(weight)}.{key}", Role.WEIGHT)

    def name_of(self, weight: torch.Tensor) -> str:
        memory, layout = self.storages.locate(weight)
        known = (memory.names or {}).get(layout)
        return known[0] if known else "parameter"

    def name(self, native: torch.Tensor, name: str, role: Role) -> None:
        """Say what later runs are to call a stored tensor."""
        memory, layout = self.storages.locate(native)
        if memory.names is None:
            memory.names = {}
        memory.names[layout] = name, role
        memory.is_weight |= role is Role.WEIGHT

    def name_survivors(self) -> None:
        """What autograd has saved keeps its name in the backward pass, though that is a later run."""
        for memory in self.storages:
            for layout, tensor in memory.current.items() if not memory.is_weight else ():
                name = f"{tensor.name}.saved" if tensor.producer else tensor.name
                memory.names, memory.is_guessed = {layout: (name, Role.FEED), **(memory.names or {})}, True

    def declare(self, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """Enter an argument or a weight of the coming call, without looking at it unless the run has started."""
        memory, layout = self.storages.locate(native)
        earlier = memory.current.get(layout)
        is_known = role is Role.WEIGHT and not memory.is_guessed and layout in (memory.names or ())
        if is_known and memory.names:
            name = memory.names[layout][0]
        elif role is Role.WEIGHT:
            self.name(native, name, role)
            memory.is_guessed = False
        if earlier is None and memory.current:
            earlier = self.unseen(native, memory, layout)
        if earlier is None:
            tensor = TorchTensor(self.builder.unique(name), role, memory, layout)
            return self._store(tensor, native, now=self.builder.started)
        if is_known or earlier.name == name or (role is Role.FEED and (memory.is_weight or earlier.role is role)):
            return earlier
        return self._rename(earlier, native, name, role)

    def as_weight(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """A tensor that the program made and then set to require a gradient is a weight, though no module has it."""
        tensor.may_be_weight = False
        if not native.is_leaf or native._is_view() or tensor.memory.is_weight:
            return tensor
        return self._rename(tensor, native, *self._name(native, tensor.memory, tensor.layout))

    def overwritten(self, memory: StorageState, layout: Layout) -> Tensor | None:
        """What an op that does not read its target has written over, for its name and version."""
        if layout in (memory.outdated or ()) and memory.outdated:
            return memory.outdated[layout][0]
        named = (memory.names or {}).get(layout)
        return TorchTensor(*named, memory, layout) if named else None

    def _rename(self, earlier: TorchTensor, native: torch.Tensor, name: str, role: Role) -> TorchTensor:
        """A feed or a weight that the program made on the way here."""
        self.checks.flush()
        tensor = TorchTensor(self.builder.unique(name), role, earlier.memory, earlier.layout)
        tensor.finite, tensor.stats, tensor.held, tensor.marks = (
            earlier.finite,
            earlier.stats,
            earlier.held,
            earlier.marks,
        )
        # A weight that was only filled or copied is itself to blame for what it holds.
        makers = (each.producer for each in nonfinite_ancestry([earlier]))
        if role is Role.FEED or any(each and each.node.kind not in _ONLY_STORE for each in makers):
            tensor.aliases = [Alias(earlier)]
        earlier.successor = earlier.memory.current[earlier.layout] = tensor
        tensor.write = tensor.overwrite
        self.builder.stored(tensor, native)
        return tensor

    def updated_unseen(self, weights: Iterable[torch.Tensor]) -> None:
        """Give a new version to weights that were written unwatched, and are known to be finite."""
        for memory, layout in map(self.storages.locate, weights):
            if old := memory.current.get(layout):
                tensor = TorchTensor(old.name, Role.WEIGHT, memory, layout)
                tensor.version, tensor.finite, old.write = old.version + 1, True, None
                memory.forget()
                memory.current[layout] = tensor
            else:
                memory.forget()

    def recheck(self, tensor: TorchTensor, native: torch.Tensor) -> TorchTensor:
        """The same tensor, or a new one if it went bad unseen: through numpy, or on another thread."""
        if not (tensor.finite and native.is_cpu and native.is_floating_point()) or self.builder.reader.finite(native):
            return tensor
        if not tensor.is_current():
            return tensor
        tensor.memory.forget()
        return self.unseen(native, tensor.memory, tensor.layout)


@lru_cache(maxsize=1024, typed=True)
def constant(number: bool | int | float | complex) -> Tensor:
    value = np.asarray(float(number) if isinstance(number, int) and abs(number) >= 1 << 63 else number)
    tensor = Tensor.of(repr(number), value, Role.CONSTANT)
    tensor.finite = all_finite(value)
    return tensor
