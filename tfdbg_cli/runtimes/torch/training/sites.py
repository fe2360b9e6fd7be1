"""What is known of the places in a script from which ops are called."""

import inspect
import os
from collections import Counter
from collections.abc import Callable, Hashable, Iterator
from types import CodeType

import torch

from tfdbg_cli.runtimes.torch.internals import MODULE_CONVERSION
from tfdbg_cli.trace.raw_stack import RawStack
from tfdbg_cli.trace.source import is_user_file

_TORCH = os.path.dirname(torch.__file__)
_SETUP_FILES = (os.path.join(_TORCH, "nn", "init.py"), os.path.join(_TORCH, "serialization.py"), "<frozen importlib")
_SETUP_FUNCTIONS = frozenset(
    {MODULE_CONVERSION, "Module.apply", "Module.load_state_dict", "Tensor.__deepcopy__", "Parameter.__deepcopy__"}
)
_SETUP_METHODS = ("from_pretrained", "reset_parameters")


class CallSites:
    """A site is a line of the program together with the calls that led to it: see `RawStack.site`."""

    def __init__(self) -> None:
        self._constructors: dict[int, CodeType] = {}  # of modules, by identity
        # A site holds the ids of code objects. Keeping its stack keeps them alive, so that no id is used again.
        self._is_setup: dict[Hashable, tuple[bool, RawStack]] = {}
        self._program_sites: dict[Hashable, int] = {}  # sites that differ only in tfdbg's frames share a number
        self._distinct: dict[Hashable, int] = {}
        self._names: dict[tuple[Hashable, int], str] = {}
        self._taken: Counter[Hashable] = Counter()
        self._visits: dict[Hashable, int] = {}
        self._scoped_names: dict[Hashable, list[str]] = {}  # one for each visit of a run
        self._given: set[str] = set()
        self._untraced: list[tuple[type, Callable[[], list[str]]]] = []

    def note_constructors(self, kind: type) -> None:
        for base in kind.__mro__:
            if code := getattr(inspect.unwrap(vars(base).get("__init__", object)), "__code__", None):
                self._constructors[id(code)] = code

    def is_setup(self, site: Hashable, stack: RawStack) -> bool:
        """Whether an op builds, initialises, moves or loads a model."""
        known = self._is_setup.get(site)
        if known is None:
            known = self._is_setup[site] = self._looks_like_setup(stack), stack
        return known[0]

    def _looks_like_setup(self, stack: RawStack) -> bool:
        in_library = True
        for code in stack[::2]:
            if id(code) in self._constructors or code.co_qualname in _SETUP_FUNCTIONS or code.co_name in _SETUP_METHODS:
                return True
            in_library = in_library and not is_user_file(code.co_filename)
            if in_library and code.co_filename.startswith(_SETUP_FILES):
                return True
        return False

    def name(self, site: Hashable, stack: RawStack, short_name: str) -> str:
        """A node name that is the same in every step. Call `is_setup` first, which keeps the site's code alive.

        Counting ops would not do: only the first run holds the ops that made the data, which would shift its numbers.
        """
        if (site, short_name) not in self._program_sites:  # tfdbg's own frames differ with how a step is watched
            calls = tuple((id(code), offset) for code, offset in stack.calls())
            self._program_sites[site, short_name] = self._distinct.setdefault((calls, short_name), len(self._distinct))
        site = self._program_sites[site, short_name]
        visit = self._visits[site] = self._visits.get(site, 0) + 1
        name = self._names.get((site, visit))
        if name is None:
            name = self._names[site, visit] = (
                f"{short_name}_{self._taken[short_name]}" if self._taken[short_name] else short_name
            )
            self._taken[short_name] += 1
        return name

    def name_in_scope(self, scope: str, short_name: str, stack: RawStack, counted: str) -> str:
        """The same for an op in a module or a scope. `counted` is the name that counting this run's ops gives it.

        Only the innermost call counts as its site, so that a module's ops are named alike wherever it is called from.
        """
        site = (scope, short_name, stack[0].co_qualname, stack[1]) if stack else counted
        visit = self._visits.get(site, 0)
        self._visits[site] = visit + 1
        names = self._scoped_names.get(site) or self._scoped_names.setdefault(site, [])
        if visit == len(names):
            while counted in self._given:
                self._taken[scope, short_name] += 1
                counted = f"{scope}{short_name}_{self._taken[scope, short_name]}"
            self._given.add(counted)
            names.append(counted)
        return names[visit]

    def note_untraced(self, optimizer: type, op_names: Callable[[], list[str]]) -> None:
        """A part of this run's update was not traced. `op_names` finds the names that its ops would have had."""
        self._untraced.append((optimizer, op_names))

    def take_untraced_names(self) -> Iterator[str]:
        """The names to pass over, so that a traced part of the update is named as if all of it had been traced."""
        while self._untraced:
            optimizer, op_names = self._untraced.pop(0)
            yield from (f"{optimizer.__name__}/{name}" for name in op_names())

    def end_run(self) -> None:
        self._visits, self._untraced = {}, []
