"""The adapter and its wrappers, which stand in for one Relax VirtualMachine or for all that a script makes."""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from weakref import WeakKeyDictionary

import tvm
import tvm_ffi
from tvm.runtime.vm import VirtualMachine

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment, RuntimeAdapter, Wrapper
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.patching import patch
from tfdbg_cli.runtimes.tvm import internals, onnx_names
from tfdbg_cli.runtimes.tvm.call import RUNTIME, VmCall
from tfdbg_cli.runtimes.tvm.launches import Instrument, VmValue, is_tuple
from tfdbg_cli.runtimes.tvm.machine import MachineState
from tfdbg_cli.trace.model import Node

_WATCHED_METHODS = ("__getitem__", "set_instrument", "set_input", "invoke_stateful", "get_outputs", "invoke_closure")
_ORIGINALS = {name: getattr(VirtualMachine, name) for name in _WATCHED_METHODS}

_imported = onnx_names.recent_graphs()  # the ONNX graphs that a watched script has imported
_machines: WeakKeyDictionary[VirtualMachine, MachineState] = WeakKeyDictionary()


class WatchedFunction(Wrapper):
    def __init__(self, machine: "WatchedMachine", name: str) -> None:
        super().__init__(machine._machine.function(name), machine._attachment)
        self._machine, self._name = machine, name

    def __call__(self, *args: VmValue) -> VmValue:
        return self._machine._watch(self._name, args, lambda: self._target(*args))

    def __tvm_ffi_object__(self) -> object:
        """Lets TVM take this wherever it takes a function."""
        return self._target


class WatchedMachine(Wrapper):
    """Makes a run of each call of the VM, whether through `vm[name]` or through the stateful interface."""

    def __init__(self, target: VirtualMachine, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        if target not in _machines:
            graphs, models = list(_imported), [] if _imported else onnx_names.models_in_scope()
            _machines[target] = MachineState(
                target.module, lambda shapes: graphs or onnx_names.import_again(models, shapes)
            )
        self._machine = _machines[target]

    def __getitem__(self, name: str) -> WatchedFunction:
        return WatchedFunction(self, name)

    def _watch(self, name: str, args: Sequence[VmValue], invoke: Callable[[], VmValue]) -> VmValue:
        with self._machine.lock:
            return drive(VmCall(self._machine, name, _as_tensors(args), invoke), self._attachment.observer)

    def set_instrument(self, instrument: Instrument) -> None:
        self._machine.set_user_instrument(instrument)

    def set_input(self, func_name: str, *args: VmValue, **kwargs: VmValue) -> None:
        converted = internals.convert_inputs(self._target, func_name, args, kwargs)
        _ORIGINALS["set_input"](self._target, func_name, *converted)
        self._machine.inputs[func_name] = converted

    def invoke_stateful(self, func_name: str) -> None:
        def invoke() -> VmValue:
            _ORIGINALS["invoke_stateful"](self._target, func_name)
            return _ORIGINALS["get_outputs"](self._target, func_name)

        self._machine.outputs.pop(func_name, None)
        if func_name in self._machine.inputs:
            self._machine.outputs[func_name] = _as_tuples(
                self._watch(func_name, self._machine.inputs[func_name], invoke)
            )
        else:
            self._unwatched(func_name, invoke, "its inputs were set before the VM was wrapped.")

    def get_outputs(self, func_name: str) -> VmValue:
        if func_name in self._machine.outputs:
            return self._machine.outputs[func_name]
        return _ORIGINALS["get_outputs"](self._target, func_name)

    def invoke_closure(self, closure: VmValue, *args: VmValue) -> VmValue:
        invoke = functools.partial(_ORIGINALS["invoke_closure"], self._target, closure, *args)
        return self._unwatched("closure", invoke, "a closure's own inputs cannot be seen.")

    def _unwatched(self, name: str, invoke: Callable[[], VmValue], reason: str) -> VmValue:
        return drive(_UnwatchedCall(self._machine, name, invoke, reason), self._attachment.observer)


class _UnwatchedCall(VmCall):
    def __init__(self, machine: MachineState, name: str, invoke: Callable[[], VmValue], reason: str) -> None:
        super().__init__(machine, name, (), invoke)
        self._reason, self.notices = reason, [f"This run cannot be watched: {reason}"]

    def nodes(self) -> Sequence[Node]:
        raise Unsupported(self._reason)


class TvmAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def decorate(self, target: object, attachment: Attachment) -> WatchedMachine:
        if not isinstance(target, VirtualMachine):
            raise Unsupported(f"tfdbg wraps a relax.VirtualMachine, and this is a {type(target).__name__}.")
        return WatchedMachine(target, attachment)

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        def forwarding(name: str) -> Callable[..., VmValue]:
            @functools.wraps(_ORIGINALS[name])
            def method(vm: VirtualMachine, *args: VmValue, **kwargs: VmValue) -> VmValue:
                return getattr(WatchedMachine(vm, attachment), name)(*args, **kwargs)

            return method

        with ExitStack() as undo:
            undo.callback(_imported.clear)
            undo.enter_context(onnx_names.noting_imports(_imported))
            for name in _WATCHED_METHODS:
                patch(undo, VirtualMachine, name, forwarding(name))
            yield


def _as_tensors(args: Sequence[VmValue]) -> list[VmValue]:
    """The VM takes any array that offers DLPack. Turn those into TVM tensors, without copying them."""
    return [
        tuple(_as_tensors(arg)) if is_tuple(arg) else tvm_ffi.from_dlpack(arg) if _is_foreign(arg) else arg
        for arg in args
    ]


def _is_foreign(arg: VmValue) -> bool:
    return hasattr(arg, "__dlpack__") and not isinstance(arg, tvm.runtime.Tensor)


def _as_tuples(result: VmValue) -> VmValue:
    return tuple(map(_as_tuples, result)) if is_tuple(result) else result
