"""What is worked out once for each op, from its schema, and what is kept of each call."""

import copy
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from tfdbg_cli.runtimes.torch.capture import op_kinds
from tfdbg_cli.runtimes.torch.capture.storage import NATIVE_TYPES
from tfdbg_cli.runtimes.torch.capture.values import to_native, to_value
from tfdbg_cli.runtimes.torch.internals import OpOverload, kernel_of, schema_of, unobserved
from tfdbg_cli.trace.ops.kinds import MOVING_KINDS, OpKind
from tfdbg_cli.trace.values import Value

DEFAULT: Any = type("Default", (), {})()  # stands for an argument that the call left out

_COLLECTIVE_NAMESPACES = ("c10d", "_c10d_functional")
_NOT_COLLECTIVE = ("send", "recv", "monitored_barrier", "wait_tensor", "_wrap_tensor_autograd")
# These often make a NaN or an Inf, so an operand that they overwrite is copied first.
_PARTIAL = {OpKind.DIVIDE, OpKind.RECIPROCAL, OpKind.POWER, OpKind.SQRT, OpKind.RSQRT, OpKind.LOG, OpKind.LOG1P}
_RISKY = {*_PARTIAL, OpKind.EXP, OpKind.UNIT_DOMAIN}
# The ops behind `item` and `bool`. Outside inference mode, autograd turns the last two into the first.
_READ_OUTS = ("_local_scalar_dense", "item", "is_nonzero")
# These say something about the program besides their outputs, and some of them are left out of the trace.
_EVENTS = (
    "detach",
    "alias",
    "set_",
    "lift_fresh",
    "_amp_update_scale_",
    "zero_",
    "_foreach_zero_",
)
# The memory-efficient attention kernels, each with the axis of its output that runs along the queries.
_PADDED_ATTENTION = {"_scaled_dot_product_efficient_attention": 2, "_efficient_attention_forward": 1}
_DROPOUT_RATES = frozenset({"dropout", "dropout_p"})  # arguments of fused attention and recurrent layers
_NOT_REPEATABLE = {OpKind.RANDOM, OpKind.COLLECTIVE, OpKind.UNINITIALISED}


class Op:
    """One overload of an op.

    `reads`, `writes` and `unread` index its list of arguments. The last are tensors whose elements it does not read.
    """

    def __init__(self, func: OpOverload) -> None:
        schema = self.schema = schema_of(func)
        self.func = func
        self.run = kernel_of(func)
        self.namespace, self.kernel = schema.name.split("::")
        self.name = f"{self.namespace}.{self.kernel}"
        self.as_kernel = {"kernel": self.name}  # the attribute of a backward node
        self.short_name = self.kernel.strip("_")
        self.base_name = self.kernel.removesuffix("_").removeprefix("_foreach_")  # shared with its in-place form
        self.names = [argument.name for argument in schema.arguments]
        self.positional = sum(not argument.kwarg_only for argument in schema.arguments)
        self.kind = self._find_kind()
        self.returns = bool(schema.returns)
        self.is_view = (
            (func.is_view and self.base_name != "lift_fresh")
            or self.base_name == "_unsafe_view"
            or torch.Tag.inplace_view in func.tags
        )
        self.is_foreach = "foreach" in self.kernel or (self.kernel.startswith("_fused_") and not self.returns)
        self.is_batch_norm = self.kind is OpKind.NORMALIZE and "training" in self.names
        self.is_fused_dropout = self.kernel in ("native_dropout", "_fused_dropout")
        self.pads_logsumexp = _PADDED_ATTENTION.get(self.kernel)
        self.is_uninitialised = self.kind is OpKind.UNINITIALISED
        self.is_collective = self.kind is OpKind.COLLECTIVE
        self.is_scaling = self.base_name in ("add", "sub", "mul", "div")
        self.picks_part = self.kernel in op_kinds.PICK_PART and not {"reduce", "out"} & set(self.names)
        self.touches_part = self.picks_part or self.is_view
        # A foreign kernel's output usually comes from one of these.
        self.allocates = (self.is_uninitialised and self.base_name != "resize") or "zeros" in self.kernel
        self.is_risky = self.kind in _RISKY
        self.has_axes = self.kind in (OpKind.REDUCE, OpKind.SOFTMAX, OpKind.NORMALIZE)
        self.stays_finite = self.base_name in op_kinds.BOUNDED or (
            self.kind in MOVING_KINDS
            and self.base_name not in ("as_strided", "index_put", "_index_put_impl", "scatter")
        )
        self.repeatable = (
            self.namespace == "aten"
            and self.kind not in _NOT_REPEATABLE
            and self.base_name not in ("as_strided", "_reshape_alias", "set")
            and torch.Tag.nondeterministic_seeded not in func.tags
        )
        self.has_own_dropout = self.namespace == "aten" and not _DROPOUT_RATES.isdisjoint(self.names)
        self._sort_arguments(schema.arguments)
        self.is_ignored = self.namespace in ("profiler", "prim") or self.kernel.startswith(
            ("sym_", "is_same_size", "barrier")
        )
        self.reads_out = self.kernel in _READ_OUTS
        self.is_event = self.reads_out or self.kernel in _EVENTS
        # One flag for the ops that `special` handles, so that all the others pay for a single test.
        self.is_special = (
            self.is_foreach or self.is_batch_norm or self.is_fused_dropout or self.namespace in _COLLECTIVE_NAMESPACES
        )
        # The Backlog finds an op's operands before it runs, so it cannot take one that changes their shapes.
        self.can_wait = not (
            self.namespace in _COLLECTIVE_NAMESPACES
            or self.is_fused_dropout
            or torch.Tag.inplace_view in func.tags
            or self.base_name.startswith("resize")
            or any(argument.is_out for argument in schema.arguments)
        )
        self.returns_views = self.is_view or self.kernel.startswith("unsafe_")  # whose schemas do not say so
        # An OpLog checks only what an op returns, and keeps no copy of what it overwrites.
        self.can_be_logged = (
            self.can_wait
            and self.namespace == "aten"
            and not (self.is_special or self.is_uninitialised)
            and (not self.is_event or self.kernel == "lift_fresh")
            and (self.stays_finite or not self.returns_views)
            and (not self.writes or (self.writes == [0] and self.returns and not self.is_risky))
        )

    def _find_kind(self) -> OpKind:
        if self.namespace in _COLLECTIVE_NAMESPACES and not self.kernel.startswith(_NOT_COLLECTIVE):
            return OpKind.COLLECTIVE
        if self.namespace != "aten":
            return OpKind.OTHER
        if self.base_name == "fill" and self.schema.overload_name == "Tensor":
            return OpKind.MOVE
        if self.base_name in ("max", "min") and "other" in self.names:
            return OpKind.ELEMENTWISE
        if self.base_name == "view" and "dtype" in self.names:
            return OpKind.OTHER
        if self.base_name in op_kinds.KINDS:
            return op_kinds.KINDS[self.base_name]
        if torch.Tag.nondeterministic_seeded in self.func.tags and _DROPOUT_RATES.isdisjoint(self.names):
            return OpKind.RANDOM
        return OpKind.ELEMENTWISE if torch.Tag.pointwise in self.func.tags else OpKind.OTHER

    def _sort_arguments(self, arguments: Sequence[torch.Argument]) -> None:
        tensors = [index for index, argument in enumerate(arguments) if "Tensor" in str(argument.type)]
        if self.namespace == "c10d":  # whose schemas do not say what they write
            self.unread = [index for index in tensors if self.names[index].startswith("output")]
            self.writes = (self.unread or tensors) if self.kind is OpKind.COLLECTIVE else []
        else:
            self.writes = [index for index in tensors if arguments[index].is_write and not self.is_view]
            ignores_self = (
                self.base_name in op_kinds.IGNORE_SELF
                or self.base_name.endswith("_like")
                or self.base_name.startswith("new_")
                or self.kernel == "bernoulli_"
            )
            ignores_self = (ignores_self and self.names[:1] == ["self"]) or self.base_name == "lift_fresh"
            self.unread = [index for index in tensors if arguments[index].is_out or (ignores_self and index == 0)]
        self.reads = [
            index
            for index, argument in enumerate(arguments)
            if index not in self.unread and (index in tensors or self._is_number_operand(argument))
        ]
        order = op_kinds.INPUT_ORDERS.get(self.base_name)
        if order and set(order.split()) <= set(self.names):
            self.reads = [self.names.index(name) for name in order.split()]

    def _is_number_operand(self, argument: torch.Argument) -> bool:
        named = argument.name in op_kinds.NUMBER_OPERANDS or (self.is_foreach and argument.name.startswith("scalar"))
        return named and "number" in str(argument.type) and self.kind is not OpKind.CONSTANT

    def flatten(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> list[Any]:
        """All the arguments, in the schema's order."""
        return [*args, *[kwargs.get(name, DEFAULT) for name in self.names[len(args) :]]]

    def argument(self, args: Sequence[Any], name: str) -> Any:
        """None if the op has no such argument or the call left it out."""
        index = self.names.index(name) if name in self.names else len(args)
        return args[index] if index < len(args) and args[index] is not DEFAULT else None

    def axes(self, args: Sequence[Any], rank: int) -> tuple[int, ...] | None:
        if self.kind is OpKind.NORMALIZE:
            if shape := self.argument(args, "normalized_shape"):
                return tuple(range(rank - len(shape), rank))
            if "group" in self.names:
                return tuple(range(1, rank))
            return (0, *range(2, rank)) if self.argument(args, "training") else ()
        dims = self.argument(args, "dim")
        if dims is None or dims == [] or not rank:
            return None
        return tuple(dim % rank for dim in ([dims] if isinstance(dims, int) else dims))


class Slot(int):
    """Stands for one of the execution's inputs."""

    __slots__ = ()


class NumberSlot(Slot):
    """An input that the program passed as a Python number."""

    __slots__ = ()


@dataclass(slots=True)
class UnreadTensor:
    """Stands for a tensor whose elements the op does not read."""

    shape: tuple[int, ...]
    dtype: torch.dtype


class Call(Mapping[str, Any]):
    """A call's arguments, holding no tensor. It is the node's attributes, and calling it repeats the op."""

    __slots__ = ("args", "device", "extra", "on_host", "op")

    device: torch.device | None  # the accelerator that it ran on
    on_host: Sequence[int]  # if it ran on one, the inputs that were on the CPU all the same

    def __init__(self, op: Op, args: list[Any], extra: Mapping[str, Any] | None = None) -> None:
        self.op, self.args, self.extra, self.device = op, args, extra, None

    def device_of(self, slot: Slot) -> torch.device | None:
        """None for the CPU."""
        return None if self.device is None or slot in self.on_host else self.device

    def __call__(self, values: Sequence[Value]) -> list[Value]:
        with unobserved():
            args = [self._filled(argument, values) for argument in self.args]
            positional, named = self.split(args)
            made = self.op.func(*positional, **named)
            outputs = tensors_in(made) if self.op.returns else tensors_in([args[index] for index in self.op.writes])
            return [to_value(output) for output in outputs]

    def without_dropout(self, values: Sequence[Value]) -> list[Value]:
        """Repeat an op that applies dropout itself, with that turned off, so that it draws no random number."""
        if self.op.is_fused_dropout:
            return [values[0]]
        call = copy.copy(self)
        pairs = zip(self.op.names, self.args, strict=False)
        call.args = [
            0.0 if name in _DROPOUT_RATES and argument is not DEFAULT else argument for name, argument in pairs
        ]
        return call(values)

    def _filled(self, argument: Any, values: Sequence[Value]) -> Any:
        if isinstance(argument, NumberSlot):
            return values[argument].item()
        if isinstance(argument, Slot):
            return to_native(values[argument]).to(self.device_of(argument))
        if isinstance(argument, UnreadTensor):
            return torch.zeros(argument.shape, dtype=argument.dtype, device=self.device)
        return [self._filled(item, values) for item in argument] if isinstance(argument, list) else argument

    def split(self, args: Sequence[Any]) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments."""
        given = [pair for pair in zip(self.op.names, args, strict=False) if pair[1] is not DEFAULT]
        count = min(self.op.positional, len(given))
        count = next((index for index in range(count) if args[index] is DEFAULT), count)
        return list(args[:count]), {name: value for name, value in given[count:] if name != "pin_memory"}

    def _settings(self) -> dict[str, Any]:
        pairs = zip(self.op.names, self.args, strict=False)
        settings = {name: _shown(argument) for name, argument in pairs if _is_setting(argument)}
        return {**(self.extra or {}), **({"is_view": True} if self.op.is_view else {}), **settings}

    def __getitem__(self, name: str) -> Any:
        return self._settings()[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._settings())

    def __bool__(self) -> bool:
        """A call with no settings is an empty mapping, but is still an execution's `rerun`."""
        return True

    def __len__(self) -> int:
        return len(self._settings())


def tensors_in(nested: Any) -> list[torch.Tensor]:
    """The tensors in an op's argument or result, however deep its lists and tuples are nested."""
    if isinstance(nested, NATIVE_TYPES):
        return [nested]
    found: list[torch.Tensor] = []
    if isinstance(nested, (list, tuple)):
        for item in nested:
            if isinstance(item, NATIVE_TYPES):
                found.append(item)
            elif isinstance(item, (list, tuple)):
                found += tensors_in(item)
    return found


def _is_setting(argument: object) -> bool:
    if isinstance(argument, list):
        return all(map(_is_setting, argument))
    return not (
        argument is DEFAULT or argument is None or isinstance(argument, Slot | UnreadTensor | torch.ScriptObject)
    )


def _shown(setting: object) -> object:
    if isinstance(setting, list):
        return [_shown(item) for item in setting]
    return setting if isinstance(setting, bool | int | float | str) else str(setting).removeprefix("torch.")
