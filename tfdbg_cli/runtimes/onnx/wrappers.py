"""Stand-ins for a session and an evaluator, and the function that reports each of their calls as a run."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, cast

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.nesting import leaves
from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.adapter import Attachment, Wrapper
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.onnx.backend import Backend, Feed, Invoke, Native
from tfdbg_cli.runtimes.onnx.call import OnnxCall
from tfdbg_cli.runtimes.onnx.fetches import Fetches, is_flat, nest
from tfdbg_cli.runtimes.onnx.reentry import PASSING_THROUGH, passing_through
from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.trace.control import Observer
from tfdbg_cli.trace.values import Value

if TYPE_CHECKING:
    from onnxruntime import IOBinding, RunOptions

    from tfdbg_cli.runtimes.onnx.ort.backend import OrtBackend

InvokeWith = Callable[[Sequence[str] | None], Sequence[Native]]  # makes the program's own call, for these outputs

# These hand their results to another thread or to native code, so tfdbg can neither check nor edit them.
UNWATCHED_METHODS = ("run_async", "run_with_ortvaluevector")


class OrtValuesCall(OnnxCall):
    def __init__(self, backend: Backend, names: Sequence[str], feed: Feed, invoke: Invoke) -> None:
        outputs = cast("OrtBackend", backend).session.get_outputs()
        if any(info.name in names and not info.type.startswith("tensor(") for info in outputs):
            raise ValueError("only an OrtValue that is a tensor can be read")
        super().__init__(backend, names, feed, invoke)

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Native]:
        from tfdbg_cli.runtimes.onnx.ort.values import to_ort_value

        return [to_ort_value(outputs[name]) for name in self._names]


class _BoundCall(OrtValuesCall):
    """A call of `run_with_iobinding`. The program reads its results from the binding, so edits are written there."""

    _bound: Sequence[Native] = ()

    def package(self, outputs: Mapping[str, Value]) -> Sequence[Native]:
        bound = self._bound or self.run()
        for name, buffer in zip(self._names, bound, strict=True):
            buffer.update_inplace(outputs[name])
        return bound

    def run(self) -> Sequence[Native]:
        self._bound = super().run()
        return self._bound


def watch(
    backend: Backend,
    observer: Observer,
    fetches: Fetches,
    feed: Feed,
    invoke: InvokeWith,
    *,
    is_callable_runner: bool = False,
    call_type: type[OnnxCall] = OnnxCall,
    run_options: RunOptions | None = None,
) -> Any:
    """Make one call under an observer, and return its outputs nested as the fetches are."""
    flat = is_flat(fetches)
    asked = fetches if flat else list(leaves(fetches))
    token = PASSING_THROUGH.set(True)
    try:
        try:
            names = list(asked) if asked is not None and len(asked) else backend.output_names()
            call = call_type(backend, names, feed, lambda: invoke(asked))
        except Exception as error:
            result = invoke(asked)  # the arguments are probably wrong, so let the runtime raise its own error
            warn_unwatched(f"this call's values cannot be read ({describe_exception(error)})")
        else:
            call.fetches, call.is_callable_runner = names if flat else fetches, is_callable_runner
            call.is_plain = run_options is None and call_type is OnnxCall
            result = drive(call, observer)
    finally:
        PASSING_THROUGH.reset(token)
    return result if flat else nest(fetches, iter(result))


def watch_binding(backend: OrtBackend, observer: Observer, binding: IOBinding, run: Callable[[], None]) -> None:
    """Make one call of `run_with_iobinding` under an observer."""
    from tfdbg_cli.runtimes.onnx.ort.binding import read_binding

    def invoke(asked: Sequence[str] | None) -> Any:
        run()
        binding.synchronize_outputs()
        return binding.get_outputs()

    try:
        names, feed = read_binding(backend.session, binding)
    except Exception as error:
        reason = f"the binding of this run_with_iobinding cannot be read ({describe_exception(error)})"
    else:
        watch(backend, observer, names, feed, invoke, call_type=_BoundCall)
        return
    warn_unwatched(reason)
    with passing_through():
        run()


def watch_evaluator(
    backend: Backend, observer: Observer, run: Function, fetches: Fetches, feed: Feed, /, *args: Any, **kwargs: Any
) -> Any:
    """Make one call of a ReferenceEvaluator's `run` under an observer."""
    if args[1:2] == (True,) or kwargs.get("intermediate"):
        warn_unwatched("this call asks for every intermediate value")
        with passing_through():
            return run(fetches, feed, *args, **kwargs)
    return watch(backend, observer, fetches, feed, lambda asked: run(asked, feed, *args, **kwargs))


def warn_unwatched(reason: str) -> None:
    sentence = f"{reason[0].upper()}{reason[1:]}, so it runs unwatched."
    report_unseen(Unseen("a call of an ONNX model", sentence, cut_short=True))


def warn_unwatched_method(name: str) -> None:
    reason = f"The debugger cannot watch {name}, so it runs unwatched. Call run to debug the model."
    report_unseen(Unseen(name, reason, cut_short=True))


class _SessionWrapper(Wrapper):
    def __init__(self, target: Any, backend: Backend, attachment: Attachment) -> None:
        super().__init__(target, attachment)
        self._backend = backend

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        """Makes the wrapper pass `isinstance` as the session would."""
        return type(self._target)

    def __dir__(self) -> list[str]:
        return sorted({*dir(type(self)), *dir(self._target)})

    def make_callable(self, fetches: Fetches, feed_names: Sequence[str] = ()) -> Callable[..., Any]:
        """A function that runs the model for these fetches, given a value for each of `feed_names`."""
        names = list(feed_names)

        def runner(*values: Native) -> Any:
            if len(values) != len(names):
                raise TypeError(f"This runner takes a value for each of {names}, but was given {len(values)}.")
            feed = dict(zip(names, values, strict=True))
            return self._watch(fetches, feed, lambda asked: self._target.run(asked, feed), is_callable_runner=True)

        return runner

    def _watch(self, fetches: Fetches, feed: Feed, invoke: InvokeWith, **kind: Any) -> Any:
        return watch(self._backend, self._attachment.observer, fetches, feed, invoke, **kind)


class InferenceSessionWrapper(_SessionWrapper):
    def run(self, output_names: Fetches, input_feed: Feed, run_options: RunOptions | None = None) -> Any:
        """As the session's own, and the output names may also be nested in lists, tuples and dicts."""

        def invoke(asked: Sequence[str] | None) -> Any:
            return self._target.run(asked, input_feed, run_options)

        return self._watch(output_names, input_feed, invoke, run_options=run_options)

    def run_with_ort_values(
        self, output_names: Fetches, input_dict_ort_values: Feed, run_options: RunOptions | None = None
    ) -> Any:
        def invoke(asked: Sequence[str] | None) -> Any:
            return self._target.run_with_ort_values(asked, input_dict_ort_values, run_options)

        return self._watch(output_names, input_dict_ort_values, invoke, call_type=OrtValuesCall)

    def io_binding(self) -> IOBinding:
        from tfdbg_cli.runtimes.onnx.ort.binding import NotingBinding

        return NotingBinding(self._target)

    def run_with_iobinding(self, iobinding: IOBinding, run_options: RunOptions | None = None) -> None:
        backend, observer = cast("OrtBackend", self._backend), self._attachment.observer
        watch_binding(backend, observer, iobinding, lambda: self._target.run_with_iobinding(iobinding, run_options))

    def __getattr__(self, name: str) -> Any:
        found = super().__getattr__(name)
        if name not in UNWATCHED_METHODS:
            return found

        def unwatched(*args: Any, **kwargs: Any) -> Any:
            warn_unwatched_method(name)
            with passing_through():
                return found(*args, **kwargs)

        return unwatched


class ReferenceEvaluatorWrapper(_SessionWrapper):
    def run(self, output_names: Fetches, feed_inputs: Feed, *args: Any, **kwargs: Any) -> Any:
        """As the evaluator's own, and the output names may also be nested in lists, tuples and dicts."""
        observer = self._attachment.observer
        return watch_evaluator(self._backend, observer, self._target.run, output_names, feed_inputs, *args, **kwargs)
