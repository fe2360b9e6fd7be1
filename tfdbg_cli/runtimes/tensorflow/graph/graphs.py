"""Reports calls of sessions and functions, each as a run of its own."""

import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any
from weakref import WeakKeyDictionary, ref

import tensorflow as tf
from tensorflow.python.client import session as sessions
from tensorflow.python.eager import context
from tensorflow.python.framework import ops

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.links import Link
from tfdbg_cli.runtimes.tensorflow.graph.call import Result, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.function_call import FunctionCall, FunctionPrograms, Invoke
from tfdbg_cli.runtimes.tensorflow.graph.session_call import SessionCall, SessionPrograms
from tfdbg_cli.runtimes.tensorflow.lineage import Lineage
from tfdbg_cli.runtimes.unique_names import UniqueNames
from tfdbg_cli.trace.control import Level, Observer, Plan
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Run

_STILL_OPTIMIZED = (
    "This session was made with Grappler's rewrites on, which cannot be changed now. Run the script under tfdbg, or "
    "set graph_options.rewrite_options.disable_meta_optimizer in its config."
)
_STILL_ONEDNN = "TensorFlow had already turned oneDNN on. Set TF_ENABLE_ONEDNN_OPTS=0 before it is imported."


class Graphs:
    """All that is known of one attachment's graphs, on any thread."""

    def __init__(self, attachment: Attachment) -> None:
        self.observer = attachment.observer
        self.optimize = attachment.optimize and os.environ.get("TF_DISABLE_MKL") != "1"
        self.lineage = Lineage()
        self.notices = [] if self.optimize or _turn_onednn_off() else [_STILL_ONEDNN]
        self.runs = 0
        self._sessions: WeakKeyDictionary[Any, SessionPrograms] = WeakKeyDictionary()
        self._functions: dict[bytes, FunctionPrograms] = {}
        self._variables: dict[int, tuple[ref[Any], str]] = {}
        self._names = UniqueNames()
        self.begin_watching()

    def begin_watching(self) -> None:
        """A function that has been traced by now, and that we have not met, may have run unseen."""
        self._watched_since: int = ops.uid()

    def name_of_variable(self, handle: Any) -> str:
        """Eager variables may share a name, and most are called Variable."""
        known = self._variables.get(id(handle))
        if known and known[0]() is handle:
            return known[1]
        stem = str(getattr(handle, "_name", "Variable")).removesuffix(":0")
        name = self._names.claim(stem) + ":0"
        self._variables[id(handle)] = ref(handle), name
        return name

    def function_call(self, function: Any, arguments: Sequence[Any], invoke: Invoke, prefix: str = "") -> FunctionCall:
        if function.name not in self._functions:
            self._forget_old_functions()
            self._functions[function.name] = FunctionPrograms(ran_unseen=_serial_of(function) < self._watched_since)
        handles = {slot: self.name_of_variable(each) for slot, each in enumerate(arguments) if _is_variable(each)}
        return FunctionCall(function, self._functions[function.name], arguments, handles, invoke, prefix)

    def run_session(
        self, session: Any, run: Callable[..., Any], fetches: Any, *arguments: Any, is_callable_runner: bool = False
    ) -> Any:
        """`run` is Session.run, which is left to unpack the fetches, check the feeds and pack the results."""

        def do_run(handle: None, targets: Any, tensors: Any, feeds: Any, *options: Any) -> list[Any]:
            if _only_fills_a_queue(targets, tensors):
                return list(session._do_run(handle, targets, tensors, feeds, *options))
            call = SessionCall(
                session, self._sessions.setdefault(session, SessionPrograms()), targets, tensors, feeds, options
            )
            call.fetches, call.is_callable_runner = _names_in(fetches), is_callable_runner
            if not (self.optimize or _rewrites_are_off(session._config)):
                call.notices = [_STILL_OPTIMIZED]
            return self.drive(call)

        return run(_SessionStandIn(session, do_run), fetches, *arguments)

    def drive(self, call: TensorFlowCall[Result], prelude: Sequence[Execution] = ()) -> Result:
        """`prelude` holds the eager ops that prepared the call."""
        self.runs += 1
        call.notices = [*call.notices, *self.notices]
        return drive(call, _Informer(self.observer, call, self.lineage, prelude))

    @contextmanager
    def call_options(self) -> Iterator[None]:
        """Under which functions are to be called."""
        eager = context.context()
        own = eager.function_call_options
        if not self.optimize:
            config = unoptimized(tf.compat.v1.ConfigProto.FromString(own.config_proto_serialized))
            eager.function_call_options = context.FunctionCallOptions(own.executor_type, config)
        try:
            yield
        finally:
            eager.function_call_options = own

    def _forget_old_functions(self) -> None:
        for name in [name for name in self._functions if not context.context().has_function(name.decode())]:
            del self._functions[name]


class _Informer:
    """Passes everything on to the observer, and tells the call what the observer wants of it."""

    def __init__(
        self, observer: Observer, call: TensorFlowCall[Any], lineage: Lineage, prelude: Sequence[Execution]
    ) -> None:
        self._observer, self._call, self._lineage, self._prelude = observer, call, lineage, prelude
        self._inherited: Mapping[Tensor, Link] = {}
        self.node_finished = observer.node_finished

    def run_starting(self, run: Run) -> Plan:
        plan = self._observer.run_starting(run)
        self._call.begin(run, plan)
        for execution in self._prelude:
            execution.run_number = run.number
        if self._lineage and plan.level > Level.UNWATCHED:
            self._inherited = self._lineage.inherit(run.stored())
        return plan

    def run_finished(self, run: Run) -> None:
        self._lineage.bequeath(run, self._inherited)
        self._observer.run_finished(run)


class _SessionStandIn:
    _run = sessions.BaseSession._run

    def __init__(self, session: Any, do_run: Callable[..., Any]) -> None:
        self._session, self._do_run = session, do_run

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)


def unoptimized(config: Any) -> Any:
    """A copy of a session's or a function's config, with every rewrite off."""
    copy = tf.compat.v1.ConfigProto()
    copy.CopyFrom(config or context.context().config)
    copy.graph_options.rewrite_options.disable_meta_optimizer = True
    copy.graph_options.optimizer_options.opt_level = tf.compat.v1.OptimizerOptions.L0
    return copy


def _rewrites_are_off(config: Any) -> bool:
    return bool(config.graph_options.rewrite_options.disable_meta_optimizer)


def _turn_onednn_off() -> bool:
    """TensorFlow reads the variable once, so it is put back at once."""
    from tensorflow.python.util import _pywrap_util_port

    previous = os.environ.get("TF_ENABLE_ONEDNN_OPTS")
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = "0"
    try:
        return not _pywrap_util_port.IsMklEnabled()
    finally:
        if previous is None:
            del os.environ["TF_ENABLE_ONEDNN_OPTS"]
        else:
            os.environ["TF_ENABLE_ONEDNN_OPTS"] = previous


def _serial_of(function: Any) -> int:
    """A traced function's name ends in the value of TensorFlow's counter at that time."""
    serial = function.name.rpartition(b"_")[2]
    return int(serial) if serial.isdigit() else 0


def _is_variable(argument: Any) -> bool:
    """Of all resources, only a variable's handle is given a name."""
    return argument.dtype is tf.resource and hasattr(argument, "_name")


def _only_fills_a_queue(targets: Sequence[Any], tensors: Sequence[Any]) -> bool:
    """A queue runner's thread waits inside its run for the program to make room, and would keep the prompt."""
    in_background = threading.current_thread() is not threading.main_thread()
    return in_background and not tensors and all(op.type.startswith(("QueueEnqueue", "QueueClose")) for op in targets)


def _names_in(fetches: Any) -> Any:
    if isinstance(fetches, Mapping):
        return {str(key): _names_in(each) for key, each in fetches.items()}
    if isinstance(fetches, list | tuple):
        return [_names_in(each) for each in fetches]
    if isinstance(fetches, tf.SparseTensor):
        return _names_in([fetches.indices, fetches.values, fetches.dense_shape])
    return fetches if isinstance(fetches, str) else getattr(fetches, "name", type(fetches).__name__)
