"""What is known of one VirtualMachine across its calls."""

import sys
import threading
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from types import FrameType

from tvm_ffi import Function, Module

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tvm import internals
from tfdbg_cli.runtimes.tvm.kernel_graph import KernelGraph
from tfdbg_cli.runtimes.tvm.launches import Instrument, VmValue, is_builtin_name, is_tensor, is_tuple, leaves
from tfdbg_cli.runtimes.tvm.onnx_names import ImportedGraph, Shape

_MOST_KERNEL_GRAPHS = 32
_EARLIER_INSTRUMENT = (
    "the VM has an instrument, which ours would replace. Call set_instrument after wrap, on the wrapper."
)


class MachineState:
    """Shared by all the wrappers of one VM. It calls the VM's module directly, and so bypasses any patch."""

    def __init__(self, module: Module, graphs: Callable[[Sequence[Shape]], Sequence[ImportedGraph]]) -> None:
        """`graphs(input shapes)` gives the imported ONNX graphs that the VM may have been built from."""
        self.module, self.graphs = module, graphs
        self.user_instrument: Instrument | None = None
        self.is_probed = False  # whether `probing` has looked for an instrument that was set before `wrap`
        self._has_earlier_instrument = False
        self.kernel_graphs: dict[Hashable, KernelGraph] = {}  # by function and input shapes
        self.lock = threading.RLock()  # a VM has one instrument
        self.inputs: dict[str, Sequence[VmValue]] = {}  # of the stateful interface, by function
        self.outputs: dict[str, VmValue] = {}
        self._instruments: list[Instrument | None] = []
        self._functions: dict[str, Function] = {}
        self._parameters: dict[str, list[str]] = {}

    def function(self, name: str) -> Function:
        if name not in self._functions:
            self._functions[name] = self.module[name]
        return self._functions[name]

    def remember(self, key: Hashable, kernel_graph: KernelGraph) -> None:
        self.kernel_graphs[key] = kernel_graph
        if len(self.kernel_graphs) > _MOST_KERNEL_GRAPHS:
            del self.kernel_graphs[next(iter(self.kernel_graphs))]

    def set_user_instrument(self, instrument: Instrument | None) -> None:
        self.user_instrument, self.is_probed, self._has_earlier_instrument = instrument, True, False
        self.function("set_instrument")(instrument)

    @contextmanager
    def probing(self) -> Iterator[None]:
        """Look for an earlier instrument. TVM has no getter for it, but a run calls it, and Python sees the call."""

        def look(frame: FrameType, event: str, argument: object) -> None:
            if event == "call" and any(map(is_builtin_name, leaves(list(frame.f_locals.values())))):
                self._has_earlier_instrument = True

        # Leave the user's profiler alone: one that is written in C could not be put back.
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
        """Set the VM's instrument for the block. Blocks nest when a value is recomputed at a stop inside a call."""
        if self._has_earlier_instrument:
            raise Unsupported(_EARLIER_INSTRUMENT)
        self._instruments.append(instrument)
        self.function("set_instrument")(instrument)
        try:
            yield
        finally:
            self._instruments.pop()
            self.function("set_instrument")(self._instruments[-1] if self._instruments else self.user_instrument)

    def feed_names(self, function: str, args: Sequence[VmValue]) -> list[str]:
        """A name for each tensor among the arguments."""
        if args and function not in self._parameters:
            self._parameters[function] = internals.parameter_names(self.module, function)
        names = self._parameters.get(function, [])
        roots = [names[position] if position < len(names) else f"args/{position}" for position in range(len(args))]
        return [name for root, arg in zip(roots, args, strict=True) for name in _leaf_names(root, arg)]


def _leaf_names(root: str, value: VmValue) -> Iterator[str]:
    if is_tuple(value):
        for position, item in enumerate(value):
            yield from _leaf_names(f"{root}/{position}", item)
    elif is_tensor(value):
        yield root
