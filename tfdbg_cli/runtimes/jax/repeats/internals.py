"""Puts a step's copy into the cache of `jit`'s fast path. It needs private names that JAX has had since 0.9."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from itertools import count
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

import jax
from jax._src import api, pjit, tree_util
from jax._src.lib import jax_jit

from tfdbg_cli.runtimes.jax.internals import INTERCEPTING, Native, intercepting, is_intercepting
from tfdbg_cli.runtimes.patching import Function, patch

# After each call on the fast path, JAX calls this with the function, its arguments and its result, for `debug_nans`.
_post_hook: Any = getattr(api, "_post_hook_state", None)
_keys = count(2)
_MOST_KEYS = 16  # a program that needs more does not repeat one call for long, and stays on the slow path


class Offer(NamedTuple):
    """Says that a copy may stand in for calls of this jaxpr."""

    jaxpr: object
    copy: Any  # a jitted function of the flat arguments, which returns the flat results and then the figures
    figures: Native  # from its latest call
    step: object  # given back with each call


class Follower(Protocol):
    made: Sequence[Native] | None  # what the copy made, while the usual hooks hear of its call

    @property
    def offer(self) -> Offer | None:
        """None if the next call is to leave the fast path."""

    def follows(self, step: Any, figures: Native, arguments: Callable[[], Sequence[Native]]) -> bool:
        """The copy has been called. If the answer is False, that call is now passed to the usual hooks."""


class _Results(NamedTuple):
    """Stands for the copy's results while JAX learns their structure."""

    results: object
    figures: Native
    unpack: Callable[[object, Native], object]


jax.tree_util.register_pytree_node(
    _Results, lambda packed: (packed[:2], packed.unpack), lambda unpack, parts: unpack(*parts)
)


class FastPath:
    """For the thread that installs it, after `apply_hooks`."""

    def __init__(self, find_follower: Callable[[], Follower | None]) -> None:
        """`find_follower` gives None on any other thread."""
        self._find_follower = find_follower
        # The last of these is a value of the flag that is in the cache's key. Only under it is a copy cached, or found.
        self._keys = [next(_keys)]
        # JAX caches only its first answer for each key. If we offered no copy then, it takes a new value to ask again.
        self._looked_up: set[int] = set()  # the identities of jaxprs

    def install(self, undo: ExitStack) -> None:
        if _post_hook is not None and hasattr(pjit, "_run_python_pjit") and hasattr(jax_jit, "parse_arguments"):
            patch(undo, pjit, "_run_python_pjit", partial(self._call_and_cache, pjit._run_python_pjit))
            undo.callback(INTERCEPTING.set_local, INTERCEPTING.get_local())

    def _call_and_cache(
        self, call_slowly: Function, traced: pjit.PjitParams, flat: Sequence[Native], *call: Any
    ) -> Any:
        follower = self._find_follower() if is_intercepting() else None
        if follower is None:
            return call_slowly(traced, flat, *call)
        jaxpr, was_looked_up = traced.params["jaxpr"], INTERCEPTING.value == self._keys[-1]
        is_cached_as_slow = id(jaxpr) in self._looked_up
        if was_looked_up:
            self._looked_up.add(id(jaxpr))
        INTERCEPTING.set_local(True)
        reply = call_slowly(traced, flat, *call)
        if (offer := follower.offer) is None or len(self._keys) > _MOST_KEYS:
            return reply
        if was_looked_up and offer.jaxpr is jaxpr and not traced.consts:
            if is_cached_as_slow:
                self._keys.append(next(_keys))
                self._looked_up.clear()
            else:
                with suppress(Exception), intercepting(False):  # it is then cached as slow
                    reply = self._reply_of_copy(offer, reply)
        INTERCEPTING.set_local(self._keys[-1])
        return reply

    def _reply_of_copy(self, offer: Offer, reply: Sequence[Any]) -> Sequence[object]:
        """What JAX would have been told had it just run the copy. It caches the executable that a reply names."""
        nested, results, tree, flat, jaxpr, *_ = reply
        compiled, unpack = offer.copy.lower(*flat).compile(), partial(self._unpack, offer.step)
        if compiled._params.const_args:
            return reply
        packing = SimpleNamespace(unflatten=lambda made: _Results(tree.unflatten(made[:-1]), made[-1], unpack))
        return nested, [*results, offer.figures], packing, flat, jaxpr, compiled._executable, None, []

    def _unpack(self, step: object, results: object, figures: Native) -> object:
        """The fast path calls this to build the program's result. It is not given the arguments, as the hook is."""

        def after_call(function: Any, args: Sequence[object], kwargs: dict[str, object], returned: object) -> None:
            _post_hook.set_local(earlier)
            if returned is results:  # if a signal's exception came just before this, it has been left for a later call
                self._called(step, figures, function, args, kwargs, results)
            if programs_hook := _post_hook.value:
                programs_hook(function, args, kwargs, returned)

        earlier = _post_hook.swap_local(after_call)
        return results

    def _called(
        self, step: object, figures: Native, function: Any, args: Any, kwargs: dict[str, object], results: object
    ) -> None:
        follower = self._find_follower()
        if follower and follower.follows(step, figures, partial(_flat_arguments, function, args, kwargs)):
            if follower.offer is None:
                INTERCEPTING.set_local(True)
            return
        INTERCEPTING.set_local(True)
        traced, flat = pjit._infer_params(function._fun, function._jit_info, args, kwargs)
        with ExitStack() as undo:
            if follower:
                follower.made = [*tree_util.tree_leaves(results), figures]
                undo.callback(setattr, follower, "made", None)
            pjit._run_python_pjit(traced, flat, function._fun, args, kwargs)


def _flat_arguments(function: Any, args: Any, kwargs: dict[str, object]) -> Sequence[Native]:
    static = function._jit_info.static_argnums, function._jit_info.static_argnames
    parsed: Any = jax_jit.parse_arguments(args, (*kwargs.values(),), (*kwargs,), *static, tree_util.tracing_registry)
    return list(parsed[1])
