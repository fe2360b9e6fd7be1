"""Saves and restores what a call depends on: random generators, grad and autocast modes, and tensors' values."""

import ctypes
import random
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, cast

import numpy as np
import torch

from tfdbg_cli.runtimes.torch import internals
from tfdbg_cli.runtimes.torch.capture.ops import tensors_in
from tfdbg_cli.runtimes.torch.capture.storage import extent
from tfdbg_cli.runtimes.torch.light.internals import is_autocasting, local_part, set_write_count

RandomState = list[tuple[torch.Generator, torch.Tensor]]
_CPU_GENERATOR, _cuda, _xpu = torch.default_generator, torch.cuda, torch.xpu
_AUTOCAST_DEVICES = ("cpu", "cuda", "xpu", "mps")
_MERSENNE_TWISTER_BYTES = 625 * 4  # its 624 words, and its position among them


def random_state() -> RandomState:
    """The state of torch's generators. Reading it does not wait for a device."""
    states = [(_CPU_GENERATOR, _CPU_GENERATOR.get_state())]
    for generator in _cuda.default_generators + _xpu.default_generators:  # empty until the device is used
        states.append((generator, generator.get_state()))
    return states


def set_random_state(states: RandomState) -> None:
    for generator, state in states:
        generator.set_state(state)


class HostRandomState:
    """The state of Python's and numpy's global generators."""

    __slots__ = ("_numpy", "_python")

    def __init__(self) -> None:
        self._python = random.getstate()
        generator = cast(Any, np.random).get_bit_generator() if "numpy.random" in sys.modules else None
        # numpy's own `get_state` takes a tenth as long as a small model's whole step.
        is_default = generator is not None and type(generator) is np.random.MT19937
        address = generator.ctypes.state_address if generator and is_default else 0
        self._numpy = (generator, address, ctypes.string_at(address, _MERSENNE_TWISTER_BYTES)) if address else None

    def restore(self) -> None:
        random.setstate(self._python)
        if self._numpy:
            _, address, content = self._numpy
            ctypes.memmove(address, content, len(content))


class Modes(NamedTuple):
    """The context managers that a call was made under."""

    grad: bool
    inference: bool
    autocast: tuple[tuple[str, torch.dtype], ...]

    @contextmanager
    def entered(self) -> Iterator[None]:
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(self.inference))
            stack.enter_context(torch.set_grad_enabled(self.grad))
            for device, _ in _autocast():
                stack.enter_context(torch.autocast(device, enabled=False))
            for device, dtype in self.autocast:
                stack.enter_context(torch.autocast(device, dtype))
            try:
                yield
            finally:
                torch.clear_autocast_cache()


_WITH_GRAD, _WITHOUT_GRAD = Modes(True, False, ()), Modes(False, False, ())
_INFERENCE_WITH_GRAD, _INFERENCE = Modes(True, True, ()), Modes(False, True, ())
_is_grad_enabled, _is_inference_mode = torch.is_grad_enabled, torch.is_inference_mode_enabled


def current_modes() -> Modes:
    if is_autocasting():
        return Modes(_is_grad_enabled(), _is_inference_mode(), _autocast())
    if _is_inference_mode():
        return _INFERENCE_WITH_GRAD if _is_grad_enabled() else _INFERENCE
    return _WITH_GRAD if _is_grad_enabled() else _WITHOUT_GRAD


def _autocast() -> tuple[tuple[str, torch.dtype], ...]:
    enabled = filter(torch.is_autocast_enabled, _AUTOCAST_DEVICES)
    return tuple((device, torch.get_autocast_dtype(device)) for device in enabled)


def overwrite(native: torch.Tensor, content: torch.Tensor) -> None:
    """Write to a tensor so that neither autograd nor any mode notices."""
    with internals.unobserved(), torch.inference_mode(native.is_inference()):
        target = local_part(native).data
        if target.shape != local_part(content).shape:
            native.data = content.data
        elif target.layout is not torch.strided or _can_be_written(target):
            target.copy_(local_part(content).data)


def _can_be_written(native: torch.Tensor) -> bool:
    """False for an expanded view, and for a tensor whose memory was given back, as FSDP does."""
    layout = (*native.shape,), native.stride(), native.storage_offset(), native.dtype
    repeats = any(size > 1 and not stride for size, stride in zip(native.shape, native.stride(), strict=True))
    return not repeats and native.untyped_storage().nbytes() >= extent(layout)[1]


class Journal:
    """Remembers what tensors held, and their write counts, so that a replay's writes can be taken back."""

    def __init__(self) -> None:
        self._saved: dict[int, tuple[torch.Tensor, torch.Tensor, int | None]] = {}

    def save(self, native: torch.Tensor) -> None:
        if id(native) not in self._saved:
            with internals.unobserved():
                count = None if native.is_inference() else internals.write_count(native)
                self._saved[id(native)] = native, local_part(native).detach().clone(), count

    def restore(self, keep: Iterable[torch.Tensor] = ()) -> None:
        """Put back every tensor, except for those that share memory with one of `keep`."""
        kept = set(map(_address_of, keep)) - {0}
        for native, content, count in reversed(self._saved.values()):
            if _address_of(native) not in kept:
                overwrite(native, content)
            if count is not None:
                set_write_count(native, count)


class CollectiveInReplay(Exception):
    """One rank cannot repeat a collective alone."""


class WriteGuard(internals.DispatchMode):
    """Journals what a replay writes to tensors that it did not make, such as a cache, and refuses its collectives."""

    def __init__(self, journal: Journal) -> None:
        super().__init__()
        self._journal = journal
        self._made: set[int] = set()  # the addresses of storages

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not isinstance(func, internals.OpOverload):
            return func(*args, **kwargs)
        if "c10d" in func.namespace:
            raise CollectiveInReplay(str(func))
        schema = internals.schema_of(func)
        if schema.is_mutable:
            for index, argument in enumerate(schema.arguments):
                if argument.alias_info and argument.alias_info.is_write:
                    self._will_write(args[index] if index < len(args) else kwargs.get(argument.name))
        returned = func(*args, **kwargs)
        if not (schema.is_mutable or func.is_view):
            self._made.update(map(_address_of, tensors_in(returned)))
        return returned

    def _will_write(self, argument: object) -> None:
        for native in tensors_in(argument):
            if (address := _address_of(native)) and address not in self._made:
                self._journal.save(native)


def _address_of(native: torch.Tensor) -> int:
    """0 for a tensor with no plain storage."""
    is_plain = type(native) in (torch.Tensor, torch.nn.Parameter) and native.layout is torch.strided
    return native.untyped_storage().data_ptr() if is_plain and not internals.is_zero_tensor(native) else 0
