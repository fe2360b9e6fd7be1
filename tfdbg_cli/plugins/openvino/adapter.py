"""Meets a program's calls of OpenVINO: through a wrapper, or by patching the classes for an unedited script."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from typing import Any
from weakref import WeakSet

import openvino as ov
from openvino.utils.data_helpers import OVDict

from tfdbg_cli.plugin import RuntimeAdapter, Unseen, Unsupported, Wrapper, drive, patch_function, report_unseen
from tfdbg_cli.plugins.op_graph import Function, own_calls, program_calls_only
from tfdbg_cli.plugins.openvino.kernels import IN_FLOAT32
from tfdbg_cli.plugins.openvino.program import RUNTIME, InferCall
from tfdbg_cli.plugins.openvino.sources import note_model, note_request, program_of

_CALLBACKS = Unseen(
    "asynchronous inference",
    "OpenVINO's inferences that end in a callback, or that an AsyncInferQueue makes, are not watched. "
    "To watch them, call infer, or start_async and wait.",
    cut_short=True,
)

_with_callbacks: WeakSet[ov.InferRequest] = WeakSet()


class _Methods:
    """Stand-ins for OpenVINO's methods. Each takes the original method, and then that method's own arguments."""

    def __init__(self, attachment: Any) -> None:
        self._attachment = attachment

    def compile_model(
        self,
        original: Function,
        core: ov.Core,
        model: Any,
        device_name: str | None = None,
        config: dict[str, Any] | None = None,
        **options: Any,
    ) -> ov.CompiledModel:
        if not self._attachment.optimize:  # fusion cannot be turned off, but the narrower precision can
            config = {**(config or {}), **IN_FLOAT32}
        with own_calls():
            compiled = original(core, model, device_name, config, **options)
        # A file is read now, since the program may delete it. One that cannot be read leaves the graph unknown.
        with suppress(RuntimeError, TypeError):
            note_model(compiled, model if isinstance(model, ov.Model) else core.read_model(model, **options))
        return compiled

    def create_infer_request(self, original: Function, compiled: ov.CompiledModel) -> ov.InferRequest:
        with own_calls():
            request = original(compiled)
        note_request(request, compiled)
        return request

    def infer(
        self, original: Function, request: ov.InferRequest, inputs: Any = None, *args: Any, **options: Any
    ) -> Any:
        return self._watch(request, inputs, partial(original, request, inputs, *args, **options))

    def start_async(
        self, original: Function, request: ov.InferRequest, inputs: Any = None, *args: Any, **options: Any
    ) -> None:
        """Waits for the inference, so that it is a run like any other. The program's own `wait` then returns at once.

        With a callback that could deadlock, since the callback may wait for the program or start the request again.
        """
        start = partial(original, request, inputs, *args, **options)

        def infer() -> OVDict:
            start()
            request.wait()
            return request.results

        if request in _with_callbacks:
            report_unseen(_CALLBACKS)
            start()
        else:
            self._watch(request, inputs, infer)

    def set_callback(self, original: Function, request: ov.InferRequest, *args: Any, **kwargs: Any) -> None:
        _with_callbacks.add(request)
        original(request, *args, **kwargs)

    def start_in_queue(self, original: Function, *args: Any, **kwargs: Any) -> None:
        report_unseen(_CALLBACKS)
        original(*args, **kwargs)

    def _watch(self, request: ov.InferRequest, inputs: Any, infer: Function) -> Any:
        program = program_of(request)
        try:
            feed = program.feed_of(request, inputs)
        except (RuntimeError, TypeError, ValueError) as error:
            with own_calls():
                results = infer()  # such inputs nearly always make it raise its own error
            report_unseen(Unseen("an inference", f"The inputs of an inference could not be read: {error}", True))
            return results
        return drive(InferCall(program, request, feed, infer), self._attachment.observer)


class _Watched(Wrapper):
    def _call(self, method: str, *args: Any, **kwargs: Any) -> Any:
        stand_in = getattr(_Methods(self._attachment), method)
        return stand_in(getattr(type(self._target), method), self._target, *args, **kwargs)


class WatchedCore(_Watched):
    def compile_model(self, *args: Any, **kwargs: Any) -> "WatchedCompiledModel":
        return WatchedCompiledModel(self._call("compile_model", *args, **kwargs), self._attachment)


class WatchedCompiledModel(_Watched):
    def __call__(self, inputs: Any = None, share_inputs: bool = True, *args: Any, **options: Any) -> Any:
        # The compiled model's own request is used, since that holds the state of a model that has one.
        target = self._target
        target.query_state()  # this makes the request, if there is none yet
        note_request(target._infer_request, target)
        return WatchedRequest(target._infer_request, self._attachment).infer(inputs, share_inputs, *args, **options)

    def create_infer_request(self) -> "WatchedRequest":
        return WatchedRequest(self._call("create_infer_request"), self._attachment)

    def infer_new_request(self, inputs: Any = None) -> Any:
        return self.create_infer_request().infer(inputs)


class WatchedRequest(_Watched):
    def infer(self, *args: Any, **kwargs: Any) -> Any:
        return self._call("infer", *args, **kwargs)

    def start_async(self, *args: Any, **kwargs: Any) -> None:
        self._call("start_async", *args, **kwargs)

    def set_callback(self, *args: Any, **kwargs: Any) -> None:
        self._call("set_callback", *args, **kwargs)


class OpenVinoAdapter(RuntimeAdapter):
    runtime = RUNTIME

    def decorate(self, target: Any, attachment: Any) -> Wrapper:
        if isinstance(target, ov.Core):
            return WatchedCore(target, attachment)
        if not isinstance(target, ov.CompiledModel | ov.InferRequest):
            kind = type(target).__name__
            raise Unsupported(f"tfdbg wraps OpenVINO's Core, CompiledModel and InferRequest, but not its {kind}.")
        program_of(target)  # looks for its model now, while the caller may still have it
        return (WatchedRequest if isinstance(target, ov.InferRequest) else WatchedCompiledModel)(target, attachment)

    @contextmanager
    def install(self, attachment: Any) -> Iterator[None]:
        """A compiled model's own calls go through `InferRequest.infer`."""
        methods = _Methods(attachment)
        patches: list[tuple[type, str, Function]] = [
            (ov.Core, "compile_model", methods.compile_model),
            (ov.CompiledModel, "create_infer_request", methods.create_infer_request),
            (ov.InferRequest, "infer", methods.infer),
            (ov.InferRequest, "start_async", methods.start_async),
            (ov.InferRequest, "set_callback", methods.set_callback),
            (ov.AsyncInferQueue, "start_async", methods.start_in_queue),
        ]
        with ExitStack() as undo:
            for owner, name, stand_in in patches:
                patch_function(undo, owner, name, program_calls_only(stand_in))
            yield
