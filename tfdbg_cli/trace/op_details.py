"""What analysis needs to know about an op beyond its kind: the one place that knows how runtimes spell such things.

These are worked out from a node's op name and attributes, which every recording holds, so a recording gives the same
answers as a live run, with no adapter loaded.
"""

import re
from functools import cache

from tfdbg_cli.trace.model import Node

COMPILED_BY = "compiled_by"  # the attribute of a node that stands for compiled code; it names the compiler

_EPSILON_ATTRIBUTES = ("eps", "epsilon")
# These say where a result is stored, in which dtype, or which kernel made it. They do not say what is computed.
_STORAGE_ATTRIBUTES = {"dtype", "to", "device", "layout", "memory_format", "pin_memory", "kernel", "onnx_nodes"}


def canonical_op(node: Node) -> str:
    """A name that is equal for the same op on any runtime: `aten.leaky_relu_` and `LeakyRelu` both give `leakyrelu`."""
    return _canonical(node.op)


@cache
def _canonical(op: str) -> str:
    return re.sub(r"^aten\.|\.\w+$|_", "", op.lower())


def epsilons_of(node: Node) -> list[float]:
    """The epsilon of a fused normalisation. The list is empty if the node does not state one."""
    return [float(node.attributes[name]) for name in _EPSILON_ATTRIBUTES if name in node.attributes]


def settings_of(node: Node) -> dict[str, object]:
    """The attributes that change what the node computes, such as an axis or a stride."""
    return {name: value for name, value in node.attributes.items() if name not in _STORAGE_ATTRIBUTES}


def kernel_of(node: Node) -> str:
    """The op that really ran. A backward node is named for its derivative, which may run several ops."""
    return str(node.attributes.get("kernel", node.op))


def is_view(node: Node) -> bool:
    """Whether the runtime says that the node's output shares memory with its input."""
    return bool(node.attributes.get("is_view"))


def compiler_of(node: Node) -> str | None:
    """For a node that stands for compiled code whose result differs from that of its ops: the compiler."""
    return str(node.attributes[COMPILED_BY]) if COMPILED_BY in node.attributes else None
