"""What is left when a framework's adapter cannot load: checking the results of a few of its public calls.

An adapter relies on private names, which a new release of the framework may change. This one uses public names only, so
it can say that a result is not finite, but not which op made it so.
"""

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from operator import attrgetter
from pkgutil import resolve_name
from typing import Any

import numpy as np

from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.runtimes.adapter import Attachment, FunctionWrapper, RuntimeAdapter
from tfdbg_cli.runtimes.patching import Function, patch_function
from tfdbg_cli.runtimes.public_calls import PublicCalls
from tfdbg_cli.trace.control import Level
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.values import is_inexact


class _Depth(threading.local):
    in_call = False


class ResultsOnlyAdapter(RuntimeAdapter):
    """`unseen` says why the ops are not watched, and every run carries it."""

    def __init__(self, package: str, calls: PublicCalls, unseen: Unseen) -> None:
        self.runtime = Runtime(package, Capability.VALUES | Capability.LIVE)
        self._calls = calls
        self._unseen = unseen
        self._thread = _Depth()
        self._is_tracing: Callable[[], bool] = bool
        with suppress(ImportError, AttributeError, ValueError):
            self._is_tracing = resolve_name(calls.is_tracing or "")

    def decorate(self, target: Any, attachment: Attachment) -> Any:
        return _Checked(target, attachment, self)

    @contextmanager
    def install(self, attachment: Attachment) -> Iterator[None]:
        def check_calls(method: Function) -> Function:
            return lambda *args, **kwargs: self.call(method, args, kwargs, attachment)

        def check_what_it_returns(transform: Function) -> Function:
            def transform_and_check(*args: Any, **kwargs: Any) -> Any:
                made = transform(*args, **kwargs)
                # Given only options, as in `@jit(static_argnums=0)`, a transform returns the real decorator.
                is_decorator = not any(map(callable, [*args[:1], *kwargs.values()]))
                return check_what_it_returns(made) if is_decorator else self.decorate(made, attachment)

            return transform_and_check

        with ExitStack() as undo:
            for names, decorator in (self._calls.methods, check_calls), (self._calls.transforms, check_what_it_returns):
                for name in names:
                    module, _, path = name.partition(":")
                    owner, _, attribute = path.rpartition(".")
                    with suppress(ImportError, AttributeError):  # this release lacks that name too
                        found = resolve_name(module)
                        patch_function(undo, attrgetter(owner)(found) if owner else found, attribute, decorator)
            yield

    def call(self, function: Function, args: Any, kwargs: Any, attachment: Attachment) -> Any:
        """Make the program's call, and report it as a run unless it is inside another."""
        if self._is_tracing() or self._thread.in_call:
            return function(*args, **kwargs)
        run = Run(self.runtime)
        run.missed(self._unseen)
        plan = attachment.observer.run_starting(run)
        self._thread.in_call = True
        try:
            result = function(*args, **kwargs)
        except Exception as error:
            run.fail(error)
            raise
        else:
            if plan.level > Level.UNWATCHED:
                # A method that returns nothing, such as `backward`, is judged by the tensor that it was called on.
                run.results = list(self._tensors_in(args[:1] if result is None else result))
            return result
        finally:
            self._thread.in_call, run.finished = False, True
            attachment.observer.run_finished(run)

    def _tensors_in(self, result: object) -> Iterator[Tensor]:
        for position, native in enumerate(leaves(result)):
            with suppress(Exception):  # it is no tensor, or is a symbolic one that has no value
                value = np.asarray(self._calls.to_numpy(native) if hasattr(native, "dtype") else float(native))
                if is_inexact(value.dtype.name):
                    yield Tensor.of(f"result_{position}", value.copy())


class _Checked(FunctionWrapper):
    def __init__(self, target: Any, attachment: Attachment, adapter: ResultsOnlyAdapter) -> None:
        super().__init__(target, attachment)
        self._adapter = adapter

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._adapter.call(self._target, args, kwargs, self._attachment)

    def run(self, *args: Any, **kwargs: Any) -> Any:
        """A session is run, not called."""
        return self._adapter.call(self._target.run, args, kwargs, self._attachment)
