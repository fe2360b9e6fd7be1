"""Names for modules, weights and feeds, taken from what the program itself calls them."""

import dataclasses
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any
from weakref import ref

import torch

from tfdbg_cli.core.scopes import thread_scopes
from tfdbg_cli.runtimes.user_variables import name_in, user_variables

_DEEPEST_NESTING = 6
_is_transformed = torch._C._functorch.is_functorch_wrapped_tensor
_is_batched = torch._C._functorch.is_legacy_batchedtensor


@dataclasses.dataclass
class Root:
    """A module that was called from outside any other."""

    module: ref[torch.nn.Module]
    name: str  # empty for a wrapped module
    qualifies_weights: bool


class Names:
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
            # `weight` alone says little, and two models may have the same keys.
            qualifies = bool(name) and (not module._modules or not keys.isdisjoint(_weight_keys(module)))
            root = self.roots[id(module)] = Root(ref(module), name, qualifies)
        return root

    def _unused(self, name: str) -> str:
        taken = {root.name for root in self.roots.values()}
        return next(each for each in (name, *(f"{name}_{n}" for n in range(1, len(taken) + 1))) if each not in taken)

    def survey(self, root: Root) -> list[tuple[str, torch.Tensor]]:
        """Learn a root's modules afresh, since the program may have changed them. Returns its weights by name."""
        module = root.module()
        weights: dict[int, tuple[str, torch.Tensor]] = {}
        for path, child in module.named_modules() if module is not None else ():
            self._paths[id(child)] = path
            prefix = f"{root.name}." * root.qualifies_weights + f"{path}." * bool(path)
            for stored in (child._parameters, child._buffers):
                for key, native in stored.items():
                    if id(native) not in weights and is_readable(native):
                        weights[id(native)] = prefix + key, native
        return list(weights.values())

    def enter(self, module: torch.nn.Module, root: Root | None, offset: int) -> bool:
        """Open a module's scope, if it has one, crediting the frame `offset` calls beyond our caller's."""
        path = "" if root else self._paths.get(id(module), type(module).__name__)
        if root:
            name = root.name
        elif self._calling:
            name = path.removeprefix(self._calling[-1] + ".") or type(module).__name__
        else:  # called again by a checkpoint, in the backward pass
            name = self._prefixes.get(id(module), path).removeprefix(thread_scopes.prefix).rstrip("/")
        self._calling.append(path)
        if name:
            thread_scopes.enter(name, offset + 1)
        if id(module) in self._paths:
            self._prefixes[id(module)] = thread_scopes.prefix
        return bool(name)

    def leave(self, scoped: bool) -> None:
        self._calling.pop()
        if scoped:
            thread_scopes.leave()


def _weight_keys(module: torch.nn.Module | None) -> list[str]:
    return [] if module is None else [key for key, _ in module.named_parameters()]


def is_readable(native: object) -> bool:
    """Whether it is a tensor that the dispatcher hands over as it is: not lazy, sharded or inside a transform."""
    kind = type(native)
    if kind is not torch.nn.Parameter and kind is not torch.Tensor:
        is_lazy = issubclass(kind, torch.nn.parameter.UninitializedTensorMixin)
        if is_lazy or not issubclass(kind, torch.Tensor) or has_own_dispatch(kind):
            return False
    tensor: Any = native
    return not (_is_transformed(tensor) or _is_batched(tensor) or tensor.is_meta or tensor.is_nested)


def is_tracing() -> bool:
    """Whether the program is being exported or traced, so that its tensors or their shapes are only symbols."""
    return torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.FAKE) is not None or torch._C._is_tracing()


def has_own_dispatch(kind: type) -> bool:
    return getattr(kind, "__torch_dispatch__", None) is not torch.Tensor.__torch_dispatch__


def variable_name(wanted: object) -> str | None:
    """What the innermost of the user's functions that can see an object calls it."""
    return next(filter(None, (_find(wanted, variables) for variables in user_variables())), None)


def _find(wanted: object, variables: Mapping[str, Any]) -> str | None:
    direct = name_in(variables, wanted)
    if direct or not isinstance(wanted, torch.nn.Module):
        return direct
    for name, each in list(variables.items()):
        if issubclass(type(each), torch.nn.Module):
            if vars(each) is vars(wanted):  # its wrapper
                return name
            path = next((path for path, child in each.named_modules() if child is wanted), None)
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
    for place, argument in enumerate(args):
        found += named_tensors(names[place] if place < len(names) else f"args.{place}", argument)
    for name, argument in kwargs.items():
        found += named_tensors(name, argument)
    return found


@lru_cache(maxsize=256)
def _parameter_names(code: Any) -> tuple[str, ...]:
    return tuple(code.co_varnames[: code.co_argcount]) if code else ()


def named_tensors(name: str, nested: object, depth: int = 0) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(nested, torch.Tensor):
        if is_readable(nested):
            yield name, nested
    elif depth < _DEEPEST_NESTING:
        for key, each in _members(nested):
            if not isinstance(each, int | float | str):
                yield from named_tensors(f"{name}.{key}", each, depth + 1)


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
