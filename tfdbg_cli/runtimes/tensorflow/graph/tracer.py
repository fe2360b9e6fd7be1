"""Reports calls of sessions and functions, each as a run of its own."""

import os
import threading
from collections.abc import Callable, Mapping, Sequence
from weakref import WeakKeyDictionary, ref

import tensorflow as tf

from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.runtimes.links import NonfiniteLink
from tfdbg_cli.runtimes.steps.manual import count_steps_in
from tfdbg_cli.runtimes.steps.segmenter import Segmenter
from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.graph.call import Result, TensorFlowCall
from tfdbg_cli.runtimes.tensorflow.graph.function_call import FunctionCache, FunctionCall, Signature
from tfdbg_cli.runtimes.tensorflow.graph.optimization import rewrites_are_off, turn_onednn_off
from tfdbg_cli.runtimes.tensorflow.graph.session_call import SessionCache, SessionCall
from tfdbg_cli.runtimes.tensorflow.graph.taps import Invoke
from tfdbg_cli.runtimes.tensorflow.health.figures import Figures
from tfdbg_cli.runtimes.tensorflow.internals import (
    AtomicFunction,
    EagerTensor,
    Fetched,
    Handle,
    Session,
    SessionFeeds,
)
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


class _ThreadState(threading.local):
    def __init__(self, name_of_variable: Callable[[Handle], str]) -> None:
        self.figures = Figures(name_of_variable)
        self.segmenter = Segmenter()
        count_steps_in(self.segmenter)


class GraphTracer:
    """Turns calls of graphs into runs for one attachment, and keeps what it has read of each graph.

    All threads share it. Its methods must be called with the thread unwatched.
    """

    def __init__(self, attachment: Attachment) -> None:
        self.attachment, self.observer = attachment, attachment.observer
        self.optimize = attachment.optimize and os.environ.get("TF_DISABLE_MKL") != "1"
        self.lineage = Lineage()
        self.notices = [] if self.optimize or turn_onednn_off() else [_STILL_ONEDNN]
        self.runs = 0
        self._sessions: WeakKeyDictionary[Session, SessionCache] = WeakKeyDictionary()
        self._functions: dict[bytes, FunctionCache] = {}
        self._variables: dict[int, tuple[ref[Handle], str]] = {}
        self._thread = _ThreadState(self.name_of_variable)
        self._names = UniqueNames()
        self.begin_watching()

    @property
    def segmenter(self) -> Segmenter:
        """This thread's segmenter. The thread's eager tracer shares it, since a step may mix graphs and eager ops."""
        return self._thread.segmenter

    @property
    def figures(self) -> Figures:
        return self._thread.figures

    def begin_watching(self) -> None:
        """Note the moment. A function that was traced before now, and that we have not met, may have run unwatched."""
        self._watched_since: int = internals.next_serial()

    def name_of_variable(self, handle: Handle) -> str:
        """A unique name for the variable. Eager variables may share a name, and most are called Variable."""
        known = self._variables.get(id(handle))
        if known and known[0]() is handle:
            return known[1]
        stem = (internals.variable_name(handle) or "Variable").removesuffix(":0")
        name = self._names.claim(stem) + ":0"
        self._variables[id(handle)] = ref(handle), name
        return name

    def function_call(
        self, function: AtomicFunction, arguments: Sequence[EagerTensor], invoke: Invoke, prefix: str = ""
    ) -> FunctionCall:
        if function.name not in self._functions:
            self._forget_old_functions()
            self._functions[function.name] = FunctionCache(
                ran_unwatched=internals.function_serial(function) < self._watched_since
            )
        cache = self._functions[function.name]
        if cache.signature is None or not cache.signature.fits(arguments, prefix):
            cache.signature = Signature(function, arguments, self.name_of_variable, prefix)
        return FunctionCall(function, cache, arguments, cache.signature, invoke, self.attachment, self.figures)

    def run_session(
        self,
        session: Session,
        run: Callable[..., object],
        fetches: object,
        *arguments: object,
        is_callable_runner: bool = False,
        is_nested: bool = False,
    ) -> object:
        """`run` is `Session.run`. It still flattens the fetches, checks the feeds and packs the results."""

        def run_flat(
            targets: Sequence[tf.Operation],
            tensors: Sequence[tf.Tensor],
            feeds: SessionFeeds,
            options: Sequence[object],
        ) -> list[Fetched]:
            if _only_fills_a_queue(targets, tensors):
                return internals.run_flat(session, targets, tensors, feeds, options)
            cache = self._sessions.setdefault(session, SessionCache())
            call = SessionCall(session, cache, targets, tensors, feeds, options)
            call.fetches, call.is_callable_runner = _names_in(fetches), is_callable_runner
            if not (self.optimize or rewrites_are_off(internals.session_config(session))):
                call.notices = [_STILL_OPTIMIZED]
            return self.drive(call, is_nested=is_nested)

        return run(internals.InterceptedSession(session, run_flat), fetches, *arguments)

    def drive(
        self,
        call: TensorFlowCall[Result],
        prelude: Sequence[Execution] = (),
        *,
        sees_later_updates: bool = True,
        is_nested: bool = False,
    ) -> Result:
        """Make the call as a run of its own, and return or raise as the call does.

        `prelude` holds the eager ops that prepared it. A nested call is made while an eager run stays open, and
        belongs to that run's step.
        """
        self.runs += 1
        segmenter = self.segmenter
        segmenter.report(call.step_event(sees_later_updates))
        call.position = segmenter.position if is_nested else segmenter.end_run()
        call.notices = [*call.notices, *self.notices]
        return drive(call, _CallObserver(self.observer, self.lineage, prelude), self.attachment.light)

    def _forget_old_functions(self) -> None:
        for name in [name for name in self._functions if not internals.eager_context().has_function(name.decode())]:
            del self._functions[name]


class _CallObserver:
    """Wraps the observer for one call: links its tensors to those of other runs."""

    def __init__(self, observer: Observer, lineage: Lineage, prelude: Sequence[Execution]) -> None:
        self._observer, self._lineage, self._prelude = observer, lineage, prelude
        self._inherited: Mapping[Tensor, NonfiniteLink] = {}
        self.node_finished = observer.node_finished

    def run_starting(self, run: Run) -> Plan:
        plan = self._observer.run_starting(run)
        for execution in self._prelude:
            execution.run_number = run.number
        if self._lineage and plan.level > Level.UNWATCHED:
            self._inherited = self._lineage.link_inputs(run.stored())
        return plan

    def run_finished(self, run: Run) -> None:
        self._lineage.remember_results(run, self._inherited)
        self._observer.run_finished(run)


def _only_fills_a_queue(targets: Sequence[tf.Operation], tensors: Sequence[tf.Tensor]) -> bool:
    """Whether this is a queue runner's call, which must go unwatched.

    It waits until the program makes room in the queue, and would hold the prompt all that time.
    """
    in_background = threading.current_thread() is not threading.main_thread()
    return in_background and not tensors and all(op.type.startswith(("QueueEnqueue", "QueueClose")) for op in targets)


def _names_in(fetches: object) -> object:
    if isinstance(fetches, Mapping):
        return {str(key): _names_in(fetch) for key, fetch in fetches.items()}
    if isinstance(fetches, list | tuple):
        return [_names_in(fetch) for fetch in fetches]
    if isinstance(fetches, tf.SparseTensor):
        return _names_in([fetches.indices, fetches.values, fetches.dense_shape])
    return fetches if isinstance(fetches, str) else getattr(fetches, "name", type(fetches).__name__)
