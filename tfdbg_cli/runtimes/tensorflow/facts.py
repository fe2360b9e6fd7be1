"""Gathers what an audit needs and no op shows: which variables are trainable, differentiated or missed by a load."""

import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from traceback import walk_stack
from types import FrameType
from typing import Any
from weakref import WeakKeyDictionary, WeakSet, ref

import tensorflow as tf

from tfdbg_cli.core.errors import describe_exception
from tfdbg_cli.core.unseen import Unseen, report_unseen
from tfdbg_cli.runtimes.patching import Decorator, Function, patch_function
from tfdbg_cli.runtimes.tensorflow import internals
from tfdbg_cli.runtimes.tensorflow.graph.tracer import GraphTracer
from tfdbg_cli.trace.facts import ArraysLoaded, JobFacts, OptimizerFacts, OptimizerMade, WeightFacts
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.ops.calls import facts_of_calls
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.source import Stack, is_user_file


@dataclass
class _Record:
    variable: ref[Any]  # Keras's variable if it has one, since only that knows whether it is frozen
    made_at: Stack
    is_initial: bool = True
    request: OptimizerFacts | None = None  # set once a tape has been asked for its gradient
    gets_gradient: bool = False
    missed_by: Stack | None = None


@contextmanager
def gathering(graphs: GraphTracer, job: JobFacts) -> Iterator[None]:
    with ExitStack() as undo:
        gatherer = _Gatherer(graphs, job, undo)
        job.describers.append(gatherer.describe)
        patch_function(undo, *internals.VARIABLE_INIT, _after(gatherer.made))
        patch_function(undo, *internals.VARIABLE_ASSIGN, _after(gatherer.assigned))
        patch_function(undo, *internals.RESTORE_VARIABLE, _after(gatherer.restored))
        patch_function(undo, *internals.CREATE_OP, _after(gatherer.op_made))
        patch_function(undo, tf.GradientTape, "gradient", _after(gatherer.differentiated))
        patch_function(undo, tf.train.Checkpoint, "restore", _after(gatherer.checkpoint_restored))
        yield


def _after(note: Callable[..., None]) -> Decorator:
    """A decorator that calls the function, and then `note` with its result and its arguments."""

    def decorate(original: Function) -> Function:
        def noted(*args: Any, **kwargs: Any) -> Any:
            result = original(*args, **kwargs)
            try:
                note(result, *args, **kwargs)
            except Exception as error:
                reason = f"Variables could not be followed: {describe_exception(error)}"
                report_unseen(Unseen("what happened to variables", reason))
            return result

        return noted

    return decorate


class _Gatherer:
    def __init__(self, graphs: GraphTracer, job: JobFacts, undo: ExitStack) -> None:
        self._graphs, self._job, self._undo = graphs, job, undo
        self._records: dict[str, _Record] = {}
        self._optimizers: WeakSet[object] = WeakSet()
        self._layers: WeakKeyDictionary[object, Stack] = WeakKeyDictionary()  # where each joined its model
        self._has_patched_keras = False

    def describe(self, tensor: Tensor) -> WeightFacts | None:
        record = self._records.get(tensor.name)
        variable = record.variable() if record else None
        if record is None or variable is None:
            return None
        return WeightFacts(
            trainable=variable.trainable,
            is_initial=record.is_initial,
            gets_gradient=record.gets_gradient,
            made_at=record.made_at,
            optimizer=record.request,
            missed_by=record.missed_by,
        )

    def _record_of(self, handle: object) -> _Record | None:
        is_eager = isinstance(handle, internals.EagerTensor) and handle.dtype is tf.resource
        return self._records.get(self._graphs.name_of_variable(handle)) if is_eager else None

    def made(self, result: None, variable: tf.Variable, *args: object, **kwargs: object) -> None:
        if not isinstance(variable.handle, internals.EagerTensor):
            return
        wrapper = _keras_object_at_work("Variable")
        self._note_optimizer()
        if (layer := _keras_object_at_work("Layer")) is not None:  # Keras is patched only after its first variable
            self._layer_made(None, layer)
        record = _Record(ref(variable if wrapper is None else wrapper), capture_stack())
        # A variable that is given an array or a checkpoint's value may be given trained values.
        given = args[0] if args else kwargs.get("initial_value")
        record.is_initial = isinstance(given, tf.Tensor) or callable(given)
        record.is_initial &= not isinstance(getattr(given, "func", given), internals.RESTORED_VALUES)
        self._records[self._graphs.name_of_variable(variable.handle)] = record
        if wrapper is not None and not self._has_patched_keras and hasattr(sys.modules.get("keras"), "Model"):
            self._has_patched_keras = True
            patch_function(self._undo, sys.modules["keras"].Model, "load_weights", _after(self._weights_loaded))
            patch_function(self._undo, sys.modules["keras"].Operation, "symbolic_call", _after(self._layer_made))

    def _note_optimizer(self) -> None:
        """A Keras optimizer makes its step counter as it is made."""
        optimizer = _keras_object_at_work("Optimizer")
        if optimizer is not None and optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._job.events.append(OptimizerMade(OptimizerFacts(None)))

    def op_made(self, op: tf.Operation, *args: object, **kwargs: object) -> None:
        """A graph keeps only the lines that made an op, so the facts of the call are noted while it is running."""
        calls = capture_stack().calls()
        # A program may drop what its tf.function returns, which says nothing of the ops inside.
        starts = [at for at, (code, _) in enumerate(calls) if code is internals.TRACES_FUNCTION]
        call = facts_of_calls(calls[max(starts, default=0) :])
        layer = _layer_under_trainer() if self._layers else None
        op._tfdbg_call = call if call is None or layer is None else replace(call, layer_made_at=self._layers.get(layer))

    def _layer_made(self, result: None, layer: object, *args: object, **kwargs: object) -> None:
        self._layers.setdefault(layer, capture_stack())

    def assigned(self, result: object, variable: tf.Variable, *args: object, **kwargs: object) -> None:
        self.restored(result, variable.handle)

    def restored(self, result: object, handle: object, *args: object, **kwargs: object) -> None:
        if record := self._record_of(handle):
            record.is_initial = False

    def differentiated(
        self, gradients: object, tape: object, target: object, sources: object, *args: object, **kwargs: object
    ) -> None:
        for source, gradient in zip(tf.nest.flatten(sources), tf.nest.flatten(gradients), strict=False):
            if record := self._record_of(getattr(source, "handle", None)):
                record.request = record.request or OptimizerFacts(None)
                record.gets_gradient |= gradient is not None

    def checkpoint_restored(
        self, status: object, checkpoint: tf.train.Checkpoint, save_path: object, *args: object, **kwargs: object
    ) -> None:
        if save_path is not None:  # a job's first start has no checkpoint
            held = tf.train.TrackableView(checkpoint).descendants()
            self._loaded(one for one in held if isinstance(one, tf.Variable) or hasattr(type(one), "handle"))

    def _weights_loaded(self, result: object, model: Any, *args: object, **kwargs: object) -> None:
        self._loaded(model.weights)

    def _loaded(self, variables: Iterable[Any]) -> None:
        stack = capture_stack()
        self._job.events.append(ArraysLoaded((), stack))
        for variable in variables:
            if (record := self._record_of(variable.handle)) and record.is_initial and variable.shape:
                record.missed_by = stack


def _keras_object_at_work(class_name: str) -> object:
    """The innermost object of one of Keras's classes that has a method running, as when it makes a variable."""
    kind = getattr(sys.modules.get("keras"), class_name, None)
    if kind is None:
        return None
    kind = kind.__mro__[1] if class_name == "Variable" else kind  # layers make the backend's kind of variable
    frames = (frame for frame, _ in walk_stack(sys._getframe()) if _is_keras(frame))
    return next((owner for frame in frames if isinstance(owner := frame.f_locals.get("self"), kind)), None)


def _layer_under_trainer() -> object:
    """The layer that is running, if `fit` or the like has called it through Keras's own code alone."""
    for frame, _ in walk_stack(sys._getframe()):
        if is_user_file(frame.f_code.co_filename):
            break
        if _is_keras(frame) and frame.f_code.co_name in ("train_step", "test_step", "predict_step"):
            layer = _keras_object_at_work("Layer")
            return None if layer is frame.f_locals.get("self") else layer  # the loss belongs to the line of `fit`
    return None


def _is_keras(frame: FrameType) -> bool:
    return bool(frame.f_globals.get("__name__", "").startswith("keras."))
