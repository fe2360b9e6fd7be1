from dataclasses import replace

from tfdbg_cli.trace.model import Node
from tfdbg_cli.trace.ops.kinds import OpKind


def test_a_copy_of_a_node_takes_a_new_kind_under_either_name():
    node = Node("log", "Log", OpKind.LOG)
    copies = replace(node), replace(node, kind=OpKind.OTHER), replace(node, meaning=OpKind.EXP)
    assert [copy.kind for copy in copies] == [OpKind.LOG, OpKind.OTHER, OpKind.EXP]
