"""Every private name of TensorFlow and Keras that the adapter relies on.

Importing this module raises ImportError or AttributeError if TensorFlow lacks one, and `adapter` turns that into a
message. A name that exists only on an instance, or in a stack, cannot be checked so: test_internals.py covers those.
"""

import re
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from types import FrameType
from typing import Any, NamedTuple, TypeAlias

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.op_def_pb2 import OpDef
from tensorflow.python import pywrap_tfe
from tensorflow.python.client.session import BaseSession, SessionInterface
from tensorflow.python.eager import backprop, context, core, execute, imperative_grad, record
from tensorflow.python.eager.context import Context, FunctionCallOptions
from tensorflow.python.eager.polymorphic_function.atomic_function import AtomicFunction
from tensorflow.python.framework import func_graph, op_def_registry, ops, stack
from tensorflow.python.framework.ops import EagerTensor
from tensorflow.python.ops import gradients_util, resource_variable_ops
from tensorflow.python.profiler.internal import flops_registry  # noqa: F401  (importing it registers the counters)
from tensorflow.python.trackable import base as trackable
from tensorflow.python.util import _pywrap_util_port, deprecation
from tensorflow.tsl.profiler.protobuf.xplane_pb2 import XSpace

from tfdbg_cli.trace.values import Value

__all__ = [
    "AtomicFunction",
    "Context",
    "EagerTensor",
    "FunctionCallOptions",
    "FunctionDef",
    "OpDef",
    "SessionInterface",
    "XSpace",
]

# TensorFlow ships no types, so mypy cannot check these. They tell the reader what a function takes.
Session: TypeAlias = tf.compat.v1.Session
ConfigProto: TypeAlias = tf.compat.v1.ConfigProto
Handle: TypeAlias = EagerTensor  # a tensor of dtype `resource` that refers to a variable
Attrs = tuple[Any, ...]  # an op's attributes as eager execution takes them: a name, its value, the next name...
Fetched = Any  # what a session gives for one tensor: an array, a numpy scalar or bytes
SessionFeeds = Mapping[Any, Value]  # keyed by `tensor.ref()`


class HookPoint(NamedTuple):
    """A function of TensorFlow's that `hooks` replaces."""

    owner: object
    name: str


def _hook_point(owner: object, name: str) -> HookPoint:
    getattr(owner, name)  # so that a release that lacks it is refused now, not in the middle of the program's call
    return HookPoint(owner, name)


FAST_PATH = _hook_point(pywrap_tfe, "TFE_Py_FastPathExecute")
EXECUTE = _hook_point(pywrap_tfe, "TFE_Py_Execute")
CALL_FLAT = _hook_point(AtomicFunction, "call_flat")
CALL_FUNCTION = _hook_point(Context, "call_function")
RECORD_GRADIENT = _hook_point(execute, "record_gradient")
GRAPH_GRADIENT = _hook_point(gradients_util, "_MaybeCompile")
TAPE_GRADIENT = _hook_point(imperative_grad, "imperative_grad")
TAPE_ENTER = _hook_point(backprop.GradientTape, "__enter__")
TENSOR_READ = _hook_point(ops._EagerTensorBase, "_numpy")
SESSION_RUN = _hook_point(BaseSession, "run")
SESSION_MAKE_CALLABLE = _hook_point(BaseSession, "make_callable")
SESSION_PARTIAL_RUN = _hook_point(BaseSession, "partial_run_setup")
SESSION_INIT = _hook_point(BaseSession, "__init__")
TRACES_FUNCTION = func_graph.func_graph_from_py_func.__code__
CREATE_OP = _hook_point(tf.Graph, "_create_op_internal")
VARIABLE_INIT = _hook_point(resource_variable_ops.ResourceVariable, "__init__")
VARIABLE_ASSIGN = _hook_point(resource_variable_ops.ResourceVariable, "assign")
RESTORE_VARIABLE = _hook_point(resource_variable_ops, "shape_safe_assign_variable_handle")
# A variable that is made after its checkpoint was restored gets one of these for its initial value.
RESTORED_VALUES = (trackable.CheckpointInitialValue, trackable.CheckpointInitialValueCallable)

# Keras's methods, by module, class and name. A program may import Keras late or never, so they are looked up on use.
KERAS_RATE = "keras.src.optimizers.base_optimizer", "BaseOptimizer", "_get_current_learning_rate"
KERAS_SCALINGS = (
    ("keras.src.optimizers.base_optimizer", "BaseOptimizer", "scale_loss"),
    ("keras.src.optimizers.loss_scale_optimizer", "LossScaleOptimizer", "scale_loss"),
)

# Names that appear in stacks.
GRADIENT_FILES = ("imperative_grad.py", "gradients_util.py")
OPTIMIZER_FILES = ("optimizer.py", "optimizer_v2.py")
KERAS_LAYER_FILE = "layer.py"
TRACING_FILE = re.compile(r"tensorflow.python.(framework|util|autograph|eager.polymorphic_function)\W")
GRADIENT_DISPATCHER: str = backprop._gradient_function.__name__
INITIALIZING_FUNCTIONS = frozenset(
    {"random_uniform", "random_normal", "truncated_normal", "build_wrapper", "add_weight", "_variable_call"}
    | {"stateless_random_uniform", "stateless_random_normal", "stateless_truncated_normal"}
)

# Names that appear in graphs.
HOUSEKEEPING_FUNCTIONS = (
    b"__inference_initialize_variables",
    b"__inference__traced_save",
    b"__inference__traced_restore",
)
TAPE_SCOPE = "gradient_tape/"
# The variable in which an optimizer counts its updates: in Keras 3, in Keras 2 and in TensorFlow 1.
UPDATE_COUNTER = re.compile(r"(.*/)?(iteration|iter|global_step)(_\d+)?:0")

# Eager execution.
READ_VARIABLES = "_ReadVariablesOp"
FallbackToSlowPath: type[Exception] = core._FallbackException
StatusError: type[Exception] = core._NotOkStatusException
status_to_exception: Callable[[Exception], Exception] = core._status_to_exception
eager_context: Callable[[], Context] = context.context
anonymous_name: Callable[[], str] = context.anonymous_name
is_tape_recording: Callable[[], bool] = record.could_possibly_record
is_onednn_on: Callable[[], bool] = _pywrap_util_port.IsMklEnabled
dtype_enum: Callable[[EagerTensor], int] = EagerTensor._datatype_enum
shape_of: Callable[[EagerTensor], tuple[int, ...]] = EagerTensor._shape_tuple
size_of: Callable[[EagerTensor], int] = EagerTensor._num_elements
numpy_view: Callable[[EagerTensor], Fetched] = EagerTensor._numpy_internal
_execute_unhooked = pywrap_tfe.TFE_Py_Execute
_handle_data = resource_variable_ops.get_eager_safe_handle_data

# Gradients.
gradient_function: Callable[..., Sequence[Any]] = backprop._gradient_function
register_gradient_function: Callable[[Callable[..., Sequence[Any]]], None] = pywrap_tfe.TFE_Py_RegisterGradientFunction
_find_gradient = ops._gradient_registry.lookup
_original_op_scope = ops.Graph._original_op

# Graphs and sessions.
op_definition: Callable[[str], OpDef] = op_def_registry.get  # gives None for an unknown op
next_serial: Callable[[], int] = ops.uid
function_in: Callable[[tf.Graph, str], AtomicFunction] = ops.Graph._get_function
creation_index: Callable[[tf.Operation], int] = tf.Operation._id.fget
input_types: Callable[[tf.Operation], Sequence[tf.DType]] = tf.Operation._input_types.fget
is_reference: Callable[[tf.DType], bool] = tf.DType._is_ref_dtype.fget
default_session: Callable[[object], AbstractContextManager[Session]] = stack.default_session
_statistics_of = ops.get_stats_for_node_def
_silence_deprecations = deprecation.silence
_hook_point(BaseSession, "_do_run")  # not replaced, but checked in the same way


def execute_op(op: str | bytes, inputs: Sequence[EagerTensor], attrs: Attrs, outputs: int) -> list[EagerTensor]:
    """Run an op or a function eagerly, unseen by tapes and by our own hooks."""
    eager = eager_context()
    eager.ensure_initialized()
    try:
        return _execute_unhooked(eager._handle, eager.device_name, op, inputs, attrs, outputs) or []
    except StatusError as status:
        raise status_to_exception(status) from None


def variable_name(handle: Handle) -> str | None:
    """None for a resource that is not a variable, such as an iterator or a table."""
    return getattr(handle, "_name", None)


def variable_dtype(handle: Handle) -> int:
    return int(_handle_data(handle).shape_and_type[0].dtype)


def is_shape_inference(reader: FrameType) -> bool:
    """Whether TensorFlow itself is reading a tensor to work out a shape. `reader` is the caller of TENSOR_READ."""
    asker = reader.f_back  # `constant_value` calls `tensor.numpy()`, which is the reader
    if asker is None:
        return False
    return asker.f_code.co_name == "constant_value" and asker.f_code.co_filename.endswith("tensor_util.py")


def making_gradient_of(forward: tf.Operation) -> AbstractContextManager[None]:
    """Ops made inside the block have this op as their `forward_op`."""
    scope: AbstractContextManager[None] = _original_op_scope(ops.get_default_graph(), forward)
    return scope


def forward_op(op: tf.Operation) -> tf.Operation | None:
    return op._original_op


def gradient_function_name(op: tf.Operation) -> str | None:
    try:
        return getattr(_find_gradient(op.type), "__name__", None)
    except LookupError:
        return None


def is_stateful(op: tf.Operation) -> bool:
    return bool(op._is_stateful)


def function_label(function: AtomicFunction) -> str:
    """`train_step`, from `__inference_train_step_123`."""
    name: str = function.name.decode().removeprefix("__inference_").removeprefix("__forward_").rpartition("_")[0]
    if name.startswith("__backward_"):
        return TAPE_SCOPE + name.removeprefix("__backward_").rpartition("_")[0].strip("_<>")
    return name.strip("_<>") or "function"


def function_serial(function: AtomicFunction) -> int:
    """The value of `next_serial` when the function was traced, which its name ends in."""
    serial = function.name.rpartition(b"_")[2]
    return int(serial) if serial.isdigit() else 0


def is_compiled(function: AtomicFunction) -> bool:
    attributes = function.cached_definition.attr
    return "_XlaMustCompile" in attributes and bool(attributes["_XlaMustCompile"].b)


def set_message(error: tf.errors.OpError, message: str) -> None:
    error._message = message


def flops_of(graph: object, definition: tf.compat.v1.NodeDef) -> int | None:
    """TensorFlow's own count for an op, or None. It reads the shapes through `graph.get_tensor_by_name`."""
    with _silence_deprecations():
        flops: int | None = _statistics_of(graph, definition, "flops").value
    return flops


def session_config(session: Session) -> ConfigProto:
    return session._config


def run_flat(
    session: Session,
    targets: Sequence[tf.Operation],
    fetches: Sequence[tf.Tensor],
    feeds: SessionFeeds,
    options: Sequence[object] = (None, None),
) -> list[Fetched]:
    """Run a session on flat lists, unseen by our hooks. `options` holds its RunOptions and its RunMetadata."""
    return list(session._do_run(None, targets, fetches, feeds, *options))


FlatRunner = Callable[[Sequence[tf.Operation], Sequence[tf.Tensor], SessionFeeds, Sequence[object]], list[Fetched]]


class InterceptedSession:
    """Pass this to `Session.run` as `self`: it does all its usual work, but calls `runner` in place of `run_flat`."""

    _run = BaseSession._run

    def __init__(self, session: Session, runner: FlatRunner) -> None:
        self._session, self._runner = session, runner

    def _do_run(
        self,
        partial_run: None,
        targets: Sequence[tf.Operation],
        fetches: Sequence[tf.Tensor],
        feeds: SessionFeeds,
        *options: object,
    ) -> list[Fetched]:
        return self._runner(targets, fetches, feeds, options)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._session, name)
