"""What an adapter for another runtime is built from. examples/numpy_runtime.py is a whole one."""

from tfdbg_cli.runtimes.adapter import RuntimeAdapter, Wrapper
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.op_kind import OpKind
from tfdbg_cli.trace.run import Runtime

# Released plug-ins use these names.
GraphDecorator = RuntimeAdapter
Meaning = OpKind

__all__ = [
    "GRAPH_CAPABILITIES",
    "GraphCall",
    "GraphDecorator",
    "Meaning",
    "Node",
    "OpKind",
    "Runtime",
    "RuntimeAdapter",
    "Wrapper",
    "drive",
]
