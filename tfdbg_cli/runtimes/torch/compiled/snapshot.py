"""Saves all that a call can reach, so that a side run of it leaves no mark on the program."""

import io
import random
import sys
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from types import CellType, CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.trace.source import is_own_file, is_user_file

_MOST_HOPS = 3  # through objects other than modules and containers; beyond that lie trainers, loggers and data sets
_MOST_ITEMS = 10_000  # a longer container holds data: it is saved, and its items are not
_NOT_ENTERED = ("tfdbg_cli", "torch.utils.data", "torch._dynamo", "torch._inductor")
_MISSING = object()


class RandomState:
    """The state of torch's default generators, as it was when this was made."""

    def __init__(self) -> None:
        self._cpu = torch.get_rng_state()
        self._cuda = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []

    def restore(self) -> None:
        torch.set_rng_state(self._cpu)
        if self._cuda:
            torch.cuda.set_rng_state_all(self._cuda)


@contextmanager
def randomness_restored() -> Iterator[None]:
    ours, pythons, numpys = RandomState(), random.getstate(), np.random.get_state()
    try:
        yield
    finally:
        ours.restore()
        random.setstate(pythons)
        np.random.set_state(numpys)


class Snapshot:
    """The tensors, containers, attributes, variables and generators that some objects lead to.

    Raises Unsupported, with the end of a sentence, if they lead to something whose use cannot be undone.
    """

    def __init__(self, roots: Iterable[tuple[str, object]]) -> None:
        self._tensors: list[tuple[str, torch.Tensor, torch.Tensor]] = []  # a name, the tensor, and a copy
        self._undo: list[Callable[[], object]] = []
        self._seen: dict[int, object] = {}
        self._pending = deque((name, root, 0) for name, root in roots)
        while self._pending:
            name, found, hops = self._pending.popleft()
            if not isinstance(found, str | int | float | None) and id(found) not in self._seen:
                self._seen[id(found)] = found
                self._save(name, found, hops)

    @property
    def natives(self) -> list[torch.Tensor]:
        return [native for _, native, _ in self._tensors]

    def changed(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that have been written to."""
        return ((name, native) for name, native, copy in self._tensors if not is_unchanged(native, copy))

    def differentiated(self) -> Iterator[tuple[str, torch.Tensor]]:
        """The tensors that have been given a new gradient."""
        for name, native, _ in self._tensors:
            if native.is_leaf and native.grad is not None and id(native.grad) not in self._seen:
                yield name, native

    def restore(self) -> None:
        for _, native, copy in self._tensors:
            if native.shape != copy.shape or native.dtype != copy.dtype:
                native.data = copy
            elif not is_unchanged(native, copy):
                with torch.inference_mode(native.is_inference()):
                    native.data.copy_(copy)  # through `data`, so that autograd does not count it as a write
        for undo in self._undo:
            undo()

    def _follow(self, name: str, items: Iterable[tuple[object, object]], hops: int) -> None:
        for key, item in items:
            is_named = isinstance(key, str | int) and key not in ("_modules", "_parameters", "_buffers", "_orig_mod")
            self._pending.append((f"{name}.{key}".lstrip(".") if is_named else name, item, hops))

    def _save(self, name: str, found: Any, hops: int) -> None:
        if isinstance(found, torch.Tensor):
            self._save_tensor(name, found, hops)
        elif isinstance(found, dict | list | set | deque | tuple):
            self._save_container(name, found, hops)
        elif isinstance(found, MethodType):
            self._follow(name, [(None, found.__self__), (None, found.__func__)], hops)
        elif isinstance(found, partial):
            self._follow(name, [(None, found.func), (None, found.args), (None, found.keywords)], hops)
        elif isinstance(found, FunctionType):
            self._save_variables(found, hops)
        elif isinstance(found, torch.Generator | np.random.RandomState):
            self._undo.append(partial(found.set_state, found.get_state()))  # type: ignore[arg-type]
        elif isinstance(found, np.random.Generator):
            self._undo.append(partial(setattr, found.bit_generator, "state", found.bit_generator.state))
        elif type(found) is random.Random:
            self._undo.append(partial(found.setstate, found.getstate()))
        elif isinstance(found, np.ndarray):
            if found.flags.writeable and found.size <= _MOST_ITEMS:
                self._undo.append(partial(np.copyto, found, found.copy()))
        elif isinstance(found, Iterator):
            if not hops and found not in (sys.stdout, sys.stderr):
                raise Unsupported(f"it uses {name}, {'a file' if isinstance(found, io.IOBase) else 'an iterator'}")
        elif not isinstance(found, ModuleType):
            self._save_object(name, found, hops)

    def _save_tensor(self, name: str, native: torch.Tensor, hops: int) -> None:
        if torch.nn.parameter.is_lazy(native):
            raise Unsupported("its lazy weights are made by its first call")
        if type(native) not in (torch.Tensor, torch.nn.Parameter):
            raise Unsupported(f"{name} is a {type(native).__name__}")
        if native.layout is torch.strided and not (native.is_meta or native.is_nested):
            self._tensors.append((name, native, native.detach().clone()))
        if native.is_leaf and native.is_floating_point():
            self._undo.append(partial(setattr, native, "grad", native.grad))
            self._follow(name, [("grad", native.grad)], hops)

    def _save_container(self, name: str, container: Any, hops: int) -> None:
        if isinstance(container, dict):
            items = list(dict.items(container))
            self._undo.append(partial(_restore_dict, container, items))
        else:
            items = list(enumerate(container))
            if not isinstance(container, tuple):
                self._undo.append(partial(_refill, container, [item for _, item in items]))
        if len(items) <= _MOST_ITEMS:
            self._follow(name, items, hops)

    def _save_object(self, name: str, found: object, hops: int) -> None:
        kind = found if isinstance(found, type) else type(found)
        package = str(kind.__module__)
        if package.startswith(("torch.nn.parallel", "torch.distributed.fsdp")):
            raise Unsupported("it talks to other ranks")
        is_module = isinstance(found, torch.nn.Module)
        is_foreign = package.startswith(_NOT_ENTERED) or package.partition(".")[0] in sys.stdlib_module_names
        if isinstance(found, type):
            self._save_class(found, hops)
        elif is_module or (hops < _MOST_HOPS and (not is_foreign or kind.__name__.endswith("Namespace"))):
            self._pending.append((name, getattr(found, "__dict__", None), max(hops, 1) if is_module else hops + 1))
            self._follow("", [(None, base) for base in kind.__mro__], hops)

    def _save_class(self, kind: type, hops: int) -> None:
        """A class of the user's may count its calls, and its methods may use global variables."""
        methods = [member for member in vars(kind).values() if isinstance(member, FunctionType)]
        if any(is_user_file(method.__code__.co_filename) for method in methods):
            members = {key: member for key, member in vars(kind).items() if not key.startswith("__")}
            self._undo.append(partial(_restore_class, kind, members))
            self._follow(kind.__name__, [*members.items(), (None, vars(kind).get("__call__"))], hops)

    def _save_variables(self, function: FunctionType, hops: int) -> None:
        code, scope = function.__code__, function.__globals__
        if is_own_file(code.co_filename):
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            with suppress(ValueError):  # the variable has no value yet
                self._undo.append(partial(_restore_cell, cell, cell.cell_contents))
                self._pending.append((name, cell.cell_contents, hops))
        if is_user_file(code.co_filename):
            used = {name: scope[name] for name in _names_in(code) if name in scope}
            self._undo.append(partial(scope.update, used))
            self._follow("", [*used.items(), (None, function.__defaults__), (None, vars(function))], hops)


def is_unchanged(native: torch.Tensor, copy: torch.Tensor) -> bool:
    if native.shape != copy.shape or native.dtype != copy.dtype:
        return False
    return torch.equal(native, copy) or bool(((native == copy) | ((native != native) & (copy != copy))).all())


def _names_in(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)


def _restore_dict(container: dict[object, object], items: list[tuple[object, object]]) -> None:
    for key in container.keys() - {key for key, _ in items}:
        del container[key]
    for key, item in items:
        if dict.get(container, key, _MISSING) is not item:
            container[key] = item


def _refill(container: list[object] | set[object] | deque[object], items: list[object]) -> None:
    if list(map(id, container)) != list(map(id, items)):
        container.clear()
        (container.update if isinstance(container, set) else container.extend)(items)


def _restore_class(kind: type, members: dict[str, object]) -> None:
    for key, member in members.items():
        if vars(kind).get(key, _MISSING) is not member:
            setattr(kind, key, member)


def _restore_cell(cell: CellType, contents: object) -> None:
    cell.cell_contents = contents
