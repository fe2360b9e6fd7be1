"""What is known of the modules that a program calls, so that a step need not walk through them again."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from operator import is_not
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.capture.names import ModuleNames
from tfdbg_cli.runtimes.torch.internals import LazyTensor, is_compiled, is_compiled_wrapper, own_weights, write_count
from tfdbg_cli.runtimes.torch.light.tape.calls import Callee, CallKind
from tfdbg_cli.runtimes.torch.light.tape.state import HostRandomState
from tfdbg_cli.runtimes.user_variables import name_in, user_variables

_SMALL_BUFFER = 256 << 10  # bytes; copied before every step, since batch norm writes without raising the write count
_LARGEST_COPIED_BUFFER = 64 << 20
_MOST_SETS_OF_WEIGHTS = 4
# An update can be replayed only from a copy of the weights and the optimizer's state. A larger one is not worth that.
MOST_COPIED_BYTES = 2 << 20

Holder = dict[Any, Any]  # a module's attributes or buffers, or an optimizer's state


class ModelStart:
    """What a model held before a call."""

    __slots__ = ("buffers", "copies", "host_random")

    copies: list[Holder]  # one for each of its holders
    buffers: Sequence[tuple[torch.Tensor, torch.Tensor]]  # those that the call may write, each with a copy
    host_random: HostRandomState | None


class Model:
    """A module that is called from outside any other."""

    def __init__(self, module: torch.nn.Module, names: ModuleNames) -> None:
        self.module = module
        root = names.root(module)
        self.name = root.name
        self.named_weights = partial(names.scan_weights, root)
        self.callee = Callee(root.name or type(module).__name__, CallKind.MODEL)
        self.callee_without_weights = Callee(self.callee.name, CallKind.COMPUTES)
        self.names: dict[int, str] = {}  # of its parameters and buffers, by identity
        self.parameters: list[torch.Tensor] = []
        self.holders: list[Holder] = []  # the attributes of every module in it, and their buffers
        self.buffers: list[Holder] = []
        self.stores: list[int] = []  # the indices of the holders in which a call may leave a new tensor
        self.replicas: list[torch.nn.parallel.DistributedDataParallel] = []
        self.is_compiled = self.has_own_code = False
        self._write_counts: dict[int, int] = {}  # of the large buffers, at the last step
        for path, child in module.named_modules():
            self._add(child, f"{root.name}." * root.qualifies_weights + f"{path}." * bool(path))
        self.is_sharded = any(hasattr(parameter, "device_mesh") for parameter in self.parameters)

    def _add(self, child: torch.nn.Module, prefix: str) -> None:
        parameters, buffers = own_weights(child)
        if not type(child).__module__.startswith("torch."):
            self.stores.append(len(self.holders))
            self.has_own_code = True
        self.holders.append(vars(child))
        if isinstance(buffers, dict) and buffers:
            self.buffers.append(buffers)
            self.stores.append(len(self.holders))
            self.holders.append(buffers)
        for stored in (parameters, buffers):
            for key, native in stored.items():
                if native is not None and id(native) not in self.names:
                    self.names[id(native)] = prefix + key
                    if stored is parameters:
                        self.parameters.append(native)
        if isinstance(child, torch.nn.parallel.DistributedDataParallel):
            self.replicas.append(child)
        self.is_compiled |= is_compiled_wrapper(child) or is_compiled(child) or is_compiled(vars(child).get("forward"))

    def start(self) -> ModelStart:
        start = ModelStart()
        start.copies = list(map(dict.copy, self.holders))
        start.buffers = (
            [(buffer, buffer.detach().clone()) for buffer in self._changing_buffers()] if self.buffers else ()
        )
        # torch's own layers never draw from these generators, and reading them is slow.
        may_draw = self.has_own_code and self.module.training and torch.is_grad_enabled()
        start.host_random = HostRandomState() if may_draw else None
        return start

    def stored_since(self, start: ModelStart) -> list[tuple[Holder, str, torch.Tensor]]:
        """The tensors that calls have left in the model, such as a cache or a second loss."""
        stored = []
        for index in self.stores:
            holder, old = self.holders[index], start.copies[index]
            if len(holder) != len(old) or any(map(is_not, holder.values(), old.values())):
                new = (item for item in holder.items() if item[1] is not old.get(item[0]))
                stored += [(holder, key, member) for key, member in new if isinstance(member, torch.Tensor)]
        return stored

    def _changing_buffers(self) -> list[torch.Tensor]:
        """The buffers that the coming step may write: the small ones, and the large ones that the last step wrote."""
        changing = []
        for holder in self.buffers:
            for buffer in holder.values():
                if buffer is None or isinstance(buffer, LazyTensor) or buffer.is_meta:
                    continue
                size = buffer.numel() * buffer.element_size()
                if size <= _SMALL_BUFFER or (size <= _LARGEST_COPIED_BUFFER and self._was_written(buffer)):
                    changing.append(buffer)
        return changing

    def _was_written(self, buffer: torch.Tensor) -> bool:
        count = 0 if buffer.is_inference() else write_count(buffer)
        last, self._write_counts[id(buffer)] = self._write_counts.get(id(buffer)), count
        return count != last


@dataclass(frozen=True, eq=False)
class Weights:
    """The tensors that a step trains."""

    natives: list[torch.Tensor]
    names: tuple[str, ...]
    identities: frozenset[int]
    is_sharded: bool
    is_small: bool  # so that they can be copied at every step, with an optimizer's state


class Models:
    """A cache. It keeps modules alive, so `clear` it when the program makes a new model, and every so often."""

    def __init__(self, names: ModuleNames) -> None:
        self.known: dict[int, Model] = {}
        self._names = names
        self._weights: dict[tuple[int, ...], tuple[Weights, object]] = {}
        self._in_program: list[Model] | None = None
        self._last_names: tuple[str, ...] = ()

    def add(self, module: torch.nn.Module) -> Model:
        model = self.known[id(module)] = Model(module, self._names)
        return model

    def clear(self) -> None:
        self.known, self._weights, self._in_program = {}, {}, None

    def in_program(self) -> list[Model]:
        """The outermost modules in the program's variables. A compiled function may call any of them."""
        if self._in_program is None:
            modules = {
                id(variable): variable
                for variables in user_variables()
                for variable in list(variables.values())
                if issubclass(type(variable), torch.nn.Module)
            }
            inner = {id(child) for module in modules.values() for child in module.modules() if child is not module}
            outermost = [module for module in modules.values() if id(module) not in inner]
            self._in_program = [self.known.get(id(module)) or self.add(module) for module in outermost]
        return self._in_program

    def weights(
        self, models: Iterable[Model], optimizers: Sequence[torch.optim.Optimizer], leaves: Iterable[torch.Tensor]
    ) -> Weights:
        """Those of the models, those of the optimizers, and the other tensors that take a gradient."""
        owners: list[Model | torch.optim.Optimizer | torch.Tensor] = [*models, *optimizers, *leaves]
        key = tuple(map(id, owners))
        if key not in self._weights:
            if len(self._weights) >= _MOST_SETS_OF_WEIGHTS:  # a functional update makes new weights at every step
                self._weights = {}
            self._weights[key] = self._gather(owners), owners  # the owners are kept so that no identity is used again
        return self._weights[key][0]

    def _gather(self, owners: Sequence[Model | torch.optim.Optimizer | torch.Tensor]) -> Weights:
        found: dict[int, torch.Tensor] = {}
        for owner in owners:
            if isinstance(owner, Model):
                members = owner.parameters
            elif isinstance(owner, torch.Tensor):
                members = [owner]
            else:
                members = [weight for group in owner.param_groups for weight in group["params"]]
            found |= {id(weight): weight for weight in members if not isinstance(weight, LazyTensor)}
        models = [*(owner for owner in owners if isinstance(owner, Model)), *self.known.values()]
        natives = [weight for weight in found.values() if weight.requires_grad]
        names = tuple(_name_of(weight, models) or f"parameter_{index}" for index, weight in enumerate(natives))
        # The health log stores a tuple of names once for all the steps that share it.
        self._last_names = self._last_names if names == self._last_names else names
        is_sharded = any(hasattr(weight, "device_mesh") for weight in natives)
        is_small = (
            not is_sharded and 4 * sum(weight.numel() * weight.itemsize for weight in natives) <= MOST_COPIED_BYTES
        )
        return Weights(natives, self._last_names, frozenset(map(id, natives)), is_sharded, is_small)


def _name_of(weight: torch.Tensor, models: Iterable[Model]) -> str | None:
    for model in models:
        if name := model.names.get(id(weight)):
            return name
    return next(filter(None, (name_in(variables, weight) for variables in user_variables())), None)
