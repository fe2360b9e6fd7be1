"""What another package builds on: examples/numpy_runtime.py adds a runtime, and examples/audit_rule.py a rule."""

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.rule import Manual, Rule
from tfdbg_cli.runtimes.adapter import RuntimeAdapter, Wrapper
from tfdbg_cli.runtimes.graph.call import GRAPH_CAPABILITIES, GraphCall
from tfdbg_cli.runtimes.graph.driver import drive
from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Runtime

# Released plug-ins use these names.
GraphDecorator = RuntimeAdapter
Meaning = OpKind

__all__ = [
    "GRAPH_CAPABILITIES",
    "GraphCall",
    "GraphDecorator",
    "Manual",
    "Meaning",
    "Node",
    "OpKind",
    "Place",
    "Rule",
    "Runtime",
    "RuntimeAdapter",
    "Wrapper",
    "drive",
]
