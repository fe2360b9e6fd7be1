"""Names for modules, weights and feeds, taken from what the program itself calls them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from types import CodeType, FrameType
from typing import Any, TypeGuard
from weakref import ref

import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.torch.internals import (
    LazyTensor,
    child_modules,
    is_functorch_wrapped,
    is_legacy_batched,
    own_weights,
)
from tfdbg_cli.runtimes.user_variables import name_in, user_variables

_DEEPEST_NESTING = 6
_PARAMETER = torch.nn.Parameter

NamedNatives = Sequence[tuple[str, torch.Tensor]]


@dataclasses.dataclass
class Root:
    """A module that was called from outside any other."""

    module: ref[torch.nn.Module]
    name: str  # empty for a wrapped module
    qualifies_weights: bool  # whether its weights' names begin with its own


class ModuleNames:
    """Names the modules that one thread calls, and opens a scope for each call."""

    def __init__(self) -> None:
        self.roots: dict[int, Root] = {}
        self._paths: dict[int, str] = {}  # of the modules under the roots, as in a state_dict
        self._prefixes: dict[int, str] = {}  # where each module was last called
        self._calling: list[str] = []

    def root(self, module: torch.nn.Module, name: str | None = None) -> Root:
        root = self.roots.get(id(module))
        if root is None or root.module() is not module:
            self.roots = {key: other for key, other in self.roots.items() if other.module() is not None}
            if name is None:
                name = self._unused(variable_name(module) or type(module).__name__)
            keys = {key for other in self.roots.values() for key in _weight_keys(other.module())}
            # Prefix the weights of a lone layer, where `weight` says little, and of a model with another's keys.
            qualifies = bool(name) and (not child_modules(module) or not keys.isdisjoint(_weight_keys(module)))
            root = self.roots[id(module)] = Root(ref(module), name, qualifies)
        return root

    def _unused(self, name: str) -> str:
        taken = {root.name for root in self.roots.values()}
        candidates = (name, *(f"{name}_{number}" for number in range(1, len(taken) + 1)))
        return next(candidate for candidate in candidates if candidate not in taken)

    def scan_weights(self, root: Root) -> list[tuple[str, torch.Tensor]]:
        """A root's weights by name. It also notes its modules' paths again, since the program may change them."""
        module = root.module()
        if module is None:
            return []
        weights: dict[int, tuple[str, torch.Tensor]] = {}
        qualifier = f"{root.name}." if root.qualifies_weights else ""
        for path, child in module.named_modules():
            self._paths[id(child)] = path
            prefix = f"{qualifier}{path}." if path else qualifier
            for stored in own_weights(child):
                for key, native in stored.items():
                    if id(native) not in weights and is_readable(native):
                        weights[id(native)] = prefix + key, native
        return list(weights.values())

    def enter(self, module: torch.nn.Module, root: Root | None, caller: FrameType) -> bool:
        """Open a module's scope, credited to the caller's line. Returns whether it has one, to pass to `leave`."""
        path = "" if root else self._paths.get(id(module), type(module).__name__)
        if root:
            name = root.name
        elif self._calling:
            name = path.removeprefix(self._calling[-1] + ".") or type(module).__name__
        else:  # called again by a checkpoint, in the backward pass
            name = self._prefixes.get(id(module), path).removeprefix(thread_scopes.prefix).rstrip("/")
        self._calling.append(path)
        if name:
            thread_scopes.enter(name, caller)
        if id(module) in self._paths:
            self._prefixes[id(module)] = thread_scopes.prefix
        return bool(name)

    def leave(self, scoped: bool) -> None:
        self._calling.pop()
        if scoped:
            thread_scopes.leave()


def _weight_keys(module: torch.nn.Module | None) -> list[str]:
    return [] if module is None else [key for key, _ in module.named_parameters()]


def is_readable(native: Any) -> TypeGuard[torch.Tensor]:
    """Whether it is a tensor that the dispatcher hands over as it is: not lazy, sharded or inside a transform."""
    kind = type(native)
    if kind is _PARAMETER:  # a transform wraps a tensor in a plain one
        return not (native.is_meta or native.is_nested)
    if kind is not torch.Tensor:
        is_lazy = issubclass(kind, LazyTensor)
        if is_lazy or not issubclass(kind, torch.Tensor) or has_own_dispatch(kind):
            return False
    return not (is_functorch_wrapped(native) or is_legacy_batched(native) or native.is_meta or native.is_nested)


def has_own_dispatch(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def variable_name(wanted: object) -> str | None:
    """What the innermost of the user's functions that can see an object calls it."""
    return next(filter(None, (_find(wanted, variables) for variables in user_variables())), None)


def _find(wanted: object, variables: Mapping[str, Any]) -> str | None:
    direct = name_in(variables, wanted)
    if direct or not isinstance(wanted, torch.nn.Module):
        return direct
    for name, variable in list(variables.items()):
        if issubclass(type(variable), torch.nn.Module):
            if vars(variable) is vars(wanted):  # a wrapper shares its module's attributes
                return name
            path = next((path for path, child in variable.named_modules() if child is wanted), None)
            if path:
                return path if name == "self" else f"{name}.{path}"
    return None


def named_arguments(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[tuple[str, torch.Tensor]]:
    """The tensors among a call's arguments, by the names of its parameters."""
    code = getattr(inspect.unwrap(getattr(function, "__func__", function)), "__code__", None)
    names = _parameter_names(code)[inspect.ismethod(function) :]
    found: list[tuple[str, torch.Tensor]] = []
    for index, argument in enumerate(args):
        found += named_tensors(names[index] if index < len(names) else f"args.{index}", argument)
    for name, argument in kwargs.items():
        found += named_tensors(name, argument)
    return found


@lru_cache(maxsize=256)
def _parameter_names(code: CodeType | None) -> tuple[str, ...]:
    return tuple(code.co_varnames[: code.co_argcount]) if code else ()


def named_tensors(name: str, nested: object, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(nested, torch.Tensor):
        if is_readable(nested):
            yield name, nested
    elif depth < _DEEPEST_NESTING:
        for key, member in _members(nested):
            if not isinstance(member, int | float | str):
                yield from named_tensors(f"{name}.{key}", member, depth + 1)


def _members(nested: object) -> Sequence[tuple[object, object]]:
    if isinstance(nested, Mapping):
        return list(nested.items())
    if isinstance(nested, tuple | list):
        return list(zip(getattr(nested, "_fields", range(len(nested))), nested, strict=True))
    if dataclasses.is_dataclass(nested) and not isinstance(nested, type):
        return [(field.name, getattr(nested, field.name, None)) for field in dataclasses.fields(nested)]
    if isinstance(nested, torch.distributions.Distribution):
        return list(vars(nested).items())
    return ()
