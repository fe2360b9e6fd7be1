"""The observer that carries out watches: it runs their debug ops and publishes each run to their URLs."""

import os
import threading
import warnings
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, field
from functools import partial
from weakref import WeakKeyDictionary

from tfdbg_cli.core.errors import BadInput, TfdbgError, describe_exception
from tfdbg_cli.core.names import did_you_mean
from tfdbg_cli.core.protos.debug_pb2 import DebugOptions, DebugTensorWatch
from tfdbg_cli.core.registries import DebuggerStateRegistry
from tfdbg_cli.core.watches import summarize_debug_tensor_watches
from tfdbg_cli.recording.debug_ops import IDENTITY, DebugOp, parse_debug_op
from tfdbg_cli.recording.states import DebuggerState
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.model import Execution, Node, Role, Tensor
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.values import Value

EVERY_NODE, EVERY_SLOT = "*", -1
_UNWATCHED = Plan()


@dataclass(eq=False)
class _ActiveWatch:
    """A watch with its debug ops parsed. It has no ops if it could not be set."""

    watch: DebugTensorWatch
    ops: Sequence[DebugOp]
    accounted_for: bool = False  # it has seen its tensor, or the user has been told that it has not

    def is_on(self, node: Node | None, tensor: Tensor) -> bool:
        name, slot = self.watch.node_name, self.watch.output_slot
        if node is None or name not in (node.name, EVERY_NODE):
            return name == tensor.name
        return slot in (EVERY_SLOT, tensor.slot)


class _WatchIndex:
    """Active watches indexed by name, so that a thousand of them cost a node no more than one does."""

    def __init__(self, active_watches: Iterable[_ActiveWatch]) -> None:
        self.active_watches = list(active_watches)
        self._by_name: dict[str, list[_ActiveWatch]] = {}
        for active in self.active_watches:
            self._by_name.setdefault(active.watch.node_name, []).append(active)

    def on(self, node: Node | None, tensor: Tensor) -> list[_ActiveWatch]:
        names = dict.fromkeys((node.name, tensor.name, EVERY_NODE) if node else (tensor.name,))
        return [active for name in names for active in self._by_name.get(name, ()) if active.is_on(node, tensor)]

    def selects(self, node: Node, tensor: Tensor) -> bool:
        return bool(self.on(node, tensor))

    def urls(self) -> list[str]:
        return list(dict.fromkeys(url for active in self.active_watches for url in active.watch.debug_urls))


@dataclass
class _DebugOutputs:
    """The outputs of the debug ops in one run, and the URLs that asked for each."""

    index: _WatchIndex
    values: dict[tuple[Tensor, DebugOp], tuple[Value, list[str]]] = field(default_factory=dict)


class Watcher:
    """An Observer that applies DebugTensorWatches to every run. Runs of a forked child are ignored.

    A watch that cannot be set raises BadInput, or only warns if it tolerates failures.
    """

    def __init__(self, options: DebugOptions | None = None) -> None:
        """`options` may also be TensorFlow's own DebugOptions, which has the same wire format."""
        self.watches = list(
            DebugOptions.FromString(options.SerializeToString()).debug_tensor_watch_opts if options else ()
        )
        self._active: dict[str, _ActiveWatch] = {}  # by the summary of that watch
        self._indexes: dict[str, _WatchIndex] = {}  # at most one, by the summary of all the watches
        self._states: dict[str, DebuggerState] = {}
        self._captured: WeakKeyDictionary[Run, _DebugOutputs] = WeakKeyDictionary()
        self._warned: set[str] = set()
        self._process = os.getpid()
        self._lock = threading.RLock()

    def add(self, watch: DebugTensorWatch, run: Run | None) -> str | None:
        """Add a watch for the runs that have not begun. Returns a warning if it is tolerant and could not be set."""
        problems: list[str] = []
        if self._activate(watch, run, problems.append).ops and watch not in self.watches:
            self.watches.append(watch)
        return " ".join(problems) or None

    def run_starting(self, run: Run) -> Plan:
        if not self.watches or os.getpid() != self._process:
            return _UNWATCHED
        key = summarize_debug_tensor_watches(self.watches)
        with self._lock:
            if key not in self._indexes:
                active_watches = [self._activate(watch, run, partial(self._warn, run)) for watch in self.watches]
                self._indexes = {key: _WatchIndex(active for active in active_watches if active.ops)}
            index = self._indexes[key]
            if not index.active_watches:
                return _UNWATCHED
            self._captured[run] = _DebugOutputs(index)
        return Plan(Level.STATISTICS, selects=index.selects)

    def node_finished(self, run: Run, execution: Execution) -> None:
        if self.watches and (captured := self._captured.get(run)):
            for tensor in execution.inputs:
                if tensor.role is Role.WEIGHT and tensor.producer is None:  # before an update writes over it
                    self._apply(run, captured, None, tensor)
            for tensor in execution.outputs:
                self._apply(run, captured, execution.node, tensor)

    def run_finished(self, run: Run) -> None:
        for tensor in self.finish(run):
            if tensor.producer and tensor.cached_value is not None:
                run.store.keep(tensor, tensor.cached_value)  # so that the value counts towards the budget

    def finish(self, run: Run) -> list[Tensor]:
        """Add the debug ops' outputs to the run, publish the run, and return those outputs."""
        captured = self._captured.pop(run, None) if self._indexes else None
        if captured is None:
            return []
        for tensor in (*run.stored(), *(tensor for tensor in run.tensors if tensor.producer is None)):
            self._apply(run, captured, None, tensor)
        for active in captured.index.active_watches:
            if not active.accounted_for and not run.error:
                active.accounted_for = True
                near = did_you_mean(active.watch.node_name, run.tensor_names())
                self._warn(run, f"The watch on {watch_target(active.watch)} saw nothing in run #{run.number}.{near}")
        current = {*run.tensors, *run.stored()}  # a rewind replaces tensors, whose outputs are then left out
        outputs = [
            (_output(run, tensor, op, value), urls)
            for (tensor, op), (value, urls) in captured.values.items()
            if tensor in current
        ]
        with self._lock:
            for url in captured.index.urls():
                try:
                    self._states[url].publish(run, [tensor for tensor, urls in outputs if url in urls])
                except Exception as error:
                    self._warn(run, f"A run could not be published in full to {url}: {describe_exception(error)}")
        return [tensor for tensor, _ in outputs]

    def close(self) -> None:
        if os.getpid() != self._process:
            return
        self._active, self._indexes = {}, {}
        while self._states:
            self._states.popitem()[1].close()

    def _activate(self, watch: DebugTensorWatch, run: Run | None, warn: Callable[[str], None]) -> _ActiveWatch:
        """The active form of a watch. The first time, the watch is checked against this run's graph."""

        def refuse(error: TfdbgError) -> None:
            message = f"Cannot watch {watch_target(watch)}. {error}"
            if not watch.tolerate_debug_op_creation_failures:
                raise BadInput(message) from None
            warn(message)

        key, active = summarize_debug_tensor_watches([watch]), _ActiveWatch(watch, ())
        if key in self._active:
            return self._active[key]
        try:
            _check_target(watch, run)
        except TfdbgError as error:
            refuse(error)
            active.accounted_for = True  # it stays set, since the program may run another graph that has the node
        try:
            ops = [parse_debug_op(spelling) for spelling in watch.debug_ops or [IDENTITY]]
            for url in watch.debug_urls:
                if url not in self._states:
                    self._states[url] = DebuggerStateRegistry.create_state(self._options_for(url, watch))
            active.ops, self._active[key] = ops, active
        except TfdbgError as error:
            refuse(error)
        return active

    def _options_for(self, url: str, newest: DebugTensorWatch) -> DebugOptions:
        watches = self.watches if newest in self.watches else [*self.watches, newest]
        options = DebugOptions(debug_tensor_watch_opts=[watch for watch in watches if url in watch.debug_urls])
        for watch in options.debug_tensor_watch_opts:
            watch.debug_urls[:] = [url]
        return options

    def _apply(self, run: Run, captured: _DebugOutputs, node: Node | None, tensor: Tensor) -> None:
        for active in captured.index.on(node, tensor):
            active.accounted_for = True
            for op in active.ops:
                try:
                    if (tensor, op) not in captured.values and (value := op.apply(tensor.value())) is not None:
                        captured.values[tensor, op] = value, []
                except Exception as error:
                    self._warn(run, f"{op.name} of {tensor.name} failed: {describe_exception(error)}")
                if (tensor, op) in captured.values:
                    captured.values[tensor, op][1].extend(active.watch.debug_urls)

    def _warn(self, run: Run, text: str) -> None:
        run.notice(text)
        if text not in self._warned:
            self._warned.add(text)
            warnings.warn(f"tfdbg: {text}", RuntimeWarning, stacklevel=2)


def watch_target(watch: DebugTensorWatch) -> str:
    return f"{watch.node_name}:{watch.output_slot}" if watch.output_slot > 0 else watch.node_name or "a nameless node"


def _check_target(watch: DebugTensorWatch, run: Run | None) -> None:
    """Raise BadInput if the watch names nothing. An eager run's nodes are only known once it has finished."""
    name, slot = watch.node_name, watch.output_slot
    if not name or slot < EVERY_SLOT:
        raise BadInput("A watch needs a node_name, and an output_slot of -1 or more.")
    if run is None or name == EVERY_NODE or not (run.graph.nodes or (run.finished and run.executions)):
        return
    nodes = run.nodes()
    if node := next((node for node in nodes if node.name == name), None):
        if 0 < len(node.outputs) <= slot:
            raise BadInput(f"The last output of {name} is slot {len(node.outputs) - 1}.")
        return
    tensors = [*(output for node in nodes for output in node.outputs), *run.tensor_names()]
    if name not in tensors:
        raise BadInput(f"The graph has no such node.{did_you_mean(name, [node.name for node in nodes] + tensors)}")


def _output(run: Run, tensor: Tensor, op: DebugOp, value: Value) -> Tensor:
    """DebugIdentity keeps the tensor's own value; the others make a tensor named `TENSOR:OP`."""
    if op.name == IDENTITY:
        if tensor.cached_value is None:
            tensor.cached_value = value
        return tensor
    output = Tensor.of(f"{tensor.name}:{op.name}", value)
    output.iteration, output.version = tensor.iteration, tensor.version
    output.statistics()
    run.tensors.append(output)
    return output
