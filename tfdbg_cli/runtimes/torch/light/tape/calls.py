"""Sorts the functions of torch by what a call of one means for the tape."""

import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import Any

from tfdbg_cli.runtimes.patching import Function


class CallKind(Enum):
    IGNORED = auto()  # it computes nothing, as `size` does not
    ALIAS = auto()  # it gives a tensor that exists already, as `data`, `grad` and `detach` do
    COMPUTES = auto()
    WRITES = auto()  # it changes its first argument, or `out`
    READS_OUT = auto()  # it turns a tensor into Python numbers or text
    BACKWARD = auto()
    COLLECTIVE = auto()
    # The rest are not functions of torch's own, and are taped whole.
    MODEL = auto()
    COMPILED = auto()  # a function from torch.compile
    CLEARS_GRADIENTS = auto()
    SCALES_GRADIENTS = auto()  # it clips or unscales them
    UPDATE = auto()  # an optimizer's step
    RESULT = auto()  # it stands for the return of a wrapped function


@dataclass(frozen=True, slots=True)
class Callee:
    """What is known of a function before it is called."""

    name: str
    kind: CallKind
    is_random: bool = False
    is_test: bool = False  # it asks whether a tensor is finite
    is_loss: bool = False


_TENSOR_ATTRIBUTES = frozenset({"data", "grad", "T", "mT", "H", "mH", "real", "imag"})
_METADATA = re.compile(
    r"size|dim|ndimension|numel|nelement|stride|storage_offset|element_size|data_ptr|get_device|(untyped_)?storage"
    r"|_?is_(?!nonzero).*|has_names|result_type|device|_set_.*|_parse_to|_has_compatible_shallow_copy_type"
    r"|__(len|hash|dir|reduce_ex|setstate|deepcopy|dlpack|dlpack_device)__|_record_function.*"
)
_READS_OUT = frozenset({"item", "tolist", "numpy", "__array__", "__float__", "__repr__", "__format__"})
_DECIDES = frozenset({"__bool__", "__int__", "__index__", "is_nonzero"})
_WRITES = re.compile(r".*[^_]_|__(setitem|i(add|sub|mul|div|truediv|floordiv|mod|pow|and|or|xor|[lr]shift))__")
_RANDOM = re.compile(r"rand|normal_?$|uniform|bernoulli|multinomial|dropout|poisson|exponential|gumbel|gamma|dirichlet")
_LOSS = re.compile(r"_loss$|cross_entropy|kl_div")
_TESTS = frozenset({"isfinite", "isnan", "isinf"})
_HOOKS = frozenset({"register_hook", "retain_grad"})

KNOWN: dict[Function, Callee] = {}


def classify(function: Any) -> Callee:
    """Work out what a function is, and note it in KNOWN."""
    name = str(getattr(function, "__name__", type(function).__name__))
    if name in ("__get__", "__set__", "__delete__"):
        attribute = str(getattr(function.__self__, "__name__", ""))
        kind = CallKind.ALIAS if name == "__get__" else CallKind.WRITES
        is_taped = attribute in _TENSOR_ATTRIBUTES or (kind is CallKind.WRITES and attribute == "requires_grad")
        callee = Callee(attribute, kind if is_taped else CallKind.IGNORED)
    else:
        kind = _kind_of(name, str(getattr(function, "__module__", "")))
        callee = Callee(name, kind, bool(_RANDOM.search(name)), name in _TESTS, bool(_LOSS.search(name)))
    KNOWN[function] = callee
    return callee


def _kind_of(name: str, module: str) -> CallKind:
    if module.startswith(("torch.distributed.distributed_c10d", "torch._ops.c10d", "torch._ops._c10d")):
        return CallKind.COLLECTIVE
    if name in ("backward", "grad"):
        return CallKind.BACKWARD
    if name in _READS_OUT or name in _DECIDES:
        return CallKind.READS_OUT
    if name == "detach":
        return CallKind.ALIAS
    if _METADATA.fullmatch(name):
        return CallKind.IGNORED
    return CallKind.WRITES if _WRITES.fullmatch(name.partition(".")[0]) else CallKind.COMPUTES


def adds_hook(callee: Callee) -> bool:
    """A hook on a weight outlives the step, so a replay must not add it again."""
    return callee.name in _HOOKS


def writes_in_place(kwargs: Any) -> bool:
    """For a function that otherwise only computes."""
    return kwargs.get("out") is not None or bool(kwargs.get("inplace"))
