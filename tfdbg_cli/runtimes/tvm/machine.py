"""What is known of one VirtualMachine across its calls."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType
from typing import Any

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tvm.launches import Instrument, is_builtin_name, is_tensor, is_tuple, leaves
from tfdbg_cli.runtimes.tvm.layout import Layout
from tfdbg_cli.runtimes.tvm.onnx_names import ImportedGraph, Shape

_MOST_LAYOUTS = 32
_EARLIER_INSTRUMENT = (
    "the VM has an instrument, which ours would replace. Call set_instrument after wrap, on the wrapper."
)


class Machine:
    """Goes to the VM's module directly, so it works the same whether or not the class is patched."""

    def __init__(self, module: Any, graphs: Callable[[Sequence[Shape]], Sequence[ImportedGraph]]) -> None:
        """`graphs` gives those that the VM may have been built from, given the shapes of a call's inputs."""
        self.module, self.graphs = module, graphs
        self.users_instrument: Instrument | None = None
        self.is_probed = False  # for an instrument that was set before we came
        self._has_earlier_instrument = False
        self.layouts: dict[Hashable, Layout] = {}  # by function and input shapes
        self.lock = threading.RLock()  # a VM has one instrument
        self.inputs: dict[str, Sequence[Any]] = {}  # of the stateful interface, by function
        self.outputs: dict[str, Any] = {}
        self._instruments: list[Instrument | None] = []
        self._functions: dict[str, Any] = {}
        self._parameters: dict[str, list[str]] = {}

    def function(self, name: str) -> Any:
        if name not in self._functions:
            self._functions[name] = self.module[name]
        return self._functions[name]

    def remember(self, key: Hashable, layout: Layout) -> None:
        self.layouts[key] = layout
        if len(self.layouts) > _MOST_LAYOUTS:
            del self.layouts[next(iter(self.layouts))]

    def set_users_instrument(self, instrument: Instrument | None) -> None:
        self.users_instrument, self.is_probed, self._has_earlier_instrument = instrument, True, False
        self.function("set_instrument")(instrument)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """TVM cannot read an instrument back, but one that is written in Python shows as a call during a run."""

        def look(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and any(map(is_builtin_name, leaves(list(frame.f_locals.values())))):
                self._has_earlier_instrument = True

        # A profiler that is written in C could not be put back.
        looks = not self.is_probed and sys.getprofile() is None
        self.is_probed = True
        if looks:
            sys.setprofile(look)
        try:
            yield
        finally:
            if looks:
                sys.setprofile(None)

    @contextmanager
    def instrumented(self, instrument: Instrument | None) -> Iterator[None]:
        """May be nested: a value can be recomputed while the stepper stands inside a call."""
        if self._has_earlier_instrument:
            raise Unsupported(_EARLIER_INSTRUMENT)
        self._instruments.append(instrument)
        self.function("set_instrument")(instrument)
        try:
            yield
        finally:
            self._instruments.pop()
            self.function("set_instrument")(self._instruments[-1] if self._instruments else self.users_instrument)

    def feed_names(self, function: str, args: Sequence[Any]) -> list[str]:
        """One for each tensor among the arguments."""
        if args and function not in self._parameters:
            count = self.module["get_function_arity"](function)
            self._parameters[function] = [
                str(self.module["get_function_param_name"](function, n)) for n in range(count)
            ]
        names = self._parameters.get(function, [])
        roots = [names[position] if position < len(names) else f"args/{position}" for position in range(len(args))]
        return [name for root, arg in zip(roots, args, strict=True) for name in _leaf_names(root, arg)]


def _leaf_names(root: str, value: Any) -> Iterator[str]:
    if is_tuple(value):
        for position, item in enumerate(value):
            yield from _leaf_names(f"{root}/{position}", item)
    elif is_tensor(value):
        yield root
