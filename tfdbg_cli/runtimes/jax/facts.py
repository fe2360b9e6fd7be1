"""Gathers what an audit needs and no run shows: initial weights, loaded arrays, and eager stops of the gradient."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial, reduce
from typing import Any
from weakref import WeakValueDictionary

import jax
import numpy as np

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import Native, is_readable
from tfdbg_cli.runtimes.jax.eager.ops import READER, summarize
from tfdbg_cli.runtimes.jax.internals import Dispatch, intercepting
from tfdbg_cli.runtimes.jax.replicas import devices_stepping
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.trace.facts import ArrayInitialised, ArraysLoaded, GradientStopped, JobFacts
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.source import is_user_file
from tfdbg_cli.trace.values import is_inexact, name_of_dtype, sampled

# The functions through which a program reads arrays, each with its module. Libraries call the general ones for their
# own ends, so only the program's own calls of those count.
_GENERAL_LOADERS = (("numpy", "load"), ("jax.numpy", "load"), ("pickle", "load"), ("pickle", "loads"))
_CHECKPOINT_LOADERS = (("flax.serialization", "msgpack_restore"), ("orbax.checkpoint", "Checkpointer.restore"))
_KEEPS_INITIAL = {OpKind.MULTIPLY, OpKind.DIVIDE, OpKind.CAST, OpKind.RESHAPE, OpKind.TRANSPOSE}
_LARGEST_READ_ARCHIVE = 256 << 20  # bytes
_MOST_INITIAL_ARRAYS = 10_000
_MOST_STEPS_ON_DEVICES = 64


class Gatherer:
    def __init__(self, job: JobFacts, undo: ExitStack, name_of: Callable[[object], str | None]) -> None:
        """`name_of` gives an array's name in the open run. The patches last until `undo` closes."""
        self._job, self._undo, self._name_of = job, undo, name_of
        self._initial: WeakValueDictionary[int, jax.Array] = WeakValueDictionary()
        self._count = self._steps_on_devices = 0
        self._unpatched = [*_GENERAL_LOADERS, *_CHECKPOINT_LOADERS]
        patch_function(undo, jax.lax, "stop_gradient", self._stopping)
        self._patch_loaders()

    def dispatching(self, dispatch: Dispatch) -> None:
        """Called before a computation runs."""
        self._patch_loaders()
        with intercepting(False):
            if self._steps_on_devices < _MOST_STEPS_ON_DEVICES and (event := devices_stepping(dispatch)):
                self._steps_on_devices += 1
                self._job.events.append(event)

    def _patch_loaders(self) -> None:
        """A library is patched once the program has imported it."""
        for module, path in list(self._unpatched):
            *classes, name = path.split(".")
            owner = reduce(lambda outer, inner: getattr(outer, inner, None), classes, sys.modules.get(module))
            if hasattr(owner, name):
                self._unpatched.remove((module, path))
                loading = partial(self._loading, only_for_user=(module, path) in _GENERAL_LOADERS)
                patch_function(self._undo, owner, name, loading)

    def dispatched(self, dispatch: Dispatch, results: Sequence[Native]) -> None:
        if self._count < _MOST_INITIAL_ARRAYS and self._only_draws(dispatch):
            for array in filter(_is_matrix, results):
                self._initial[id(array)] = array
                self._count += 1
                self._job.events.append(ArrayInitialised(sampled(READER.view(array))))

    def _only_draws(self, dispatch: Dispatch) -> bool:
        """Whether its results are random numbers, perhaps scaled."""
        large = [array for array in dispatch.arguments if np.size(array) > 2]
        if internals.is_random_function(dispatch.function):
            return not large
        is_scaling = bool(large) and all(id(array) in self._initial for array in large)
        return is_scaling and summarize(dispatch).kind in _KEEPS_INITIAL

    def _stopping(self, original: Function) -> Function:
        def stop_gradient(x: object) -> object:
            for leaf in jax.tree.leaves(x):
                if name := self._name_of(getattr(leaf, "primal", None)):
                    self._job.events.append(GradientStopped(name, capture_stack()))
            return original(x)

        return stop_gradient

    def _loading(self, original: Function, only_for_user: bool) -> Function:
        def load(*args: Any, **kwargs: Any) -> Any:
            loaded = original(*args, **kwargs)
            if not only_for_user or is_user_file(sys._getframe(1).f_code.co_filename):
                with intercepting(False):
                    arrays = [np.asarray(array) for array in _arrays_in(loaded) if _is_matrix(array)]
                    samples = [(array.shape, sampled(_as_jax_reads(array))) for array in arrays]
                if samples:
                    self._job.events.append(ArraysLoaded(samples, capture_stack()))
            return loaded

        return load


def _arrays_in(loaded: object) -> list[object]:
    if not isinstance(loaded, np.lib.npyio.NpzFile):
        try:  # Orbax gives the items of a checkpoint in a mapping that is no pytree.
            return jax.tree.leaves(list(loaded.values()) if isinstance(loaded, Mapping) else loaded)
        except (TypeError, ValueError):  # a dict whose keys cannot be sorted
            return []
    if loaded.zip is None or sum(member.file_size for member in loaded.zip.infolist()) > _LARGEST_READ_ARCHIVE:
        return []
    arrays: list[object] = []
    for key in loaded.files:
        try:
            arrays.append(loaded[key])
        except ValueError:  # it holds Python objects
            continue
    return arrays


def _is_matrix(array: object) -> bool:
    if not (isinstance(array, np.ndarray | jax.Array) and isinstance(array.dtype, np.dtype) and is_readable(array)):
        return False
    return array.ndim > 1 and array.size > 0 and is_inexact(name_of_dtype(array.dtype))


def _as_jax_reads(array: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
