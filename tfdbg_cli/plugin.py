"""What an adapter for another runtime is built from. examples/numpy_runtime.py is a whole one."""

from tfdbg_cli.runtimes.adapter import GraphDecorator, Wrapper
from tfdbg_cli.runtimes.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.driver import drive
from tfdbg_cli.trace.meaning import Meaning
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.run import Runtime

__all__ = ["GRAPH_CAPABILITIES", "GraphCall", "GraphDecorator", "Meaning", "Node", "Runtime", "Wrapper", "drive"]
