"""Makes a random node of the replay draw what the same node drew in the program's own session.

ONNX Runtime gives each such node a generator of its own, seeded by the node's `seed`, or else by the process's seed
plus the node's position in its graph. So a one-node model draws the same numbers if the node has the same position and
has been run as many times.
"""

import time
from collections.abc import Sequence

from onnx import ModelProto, TensorProto, helper

from tfdbg_cli.trace.model import Compute
from tfdbg_cli.trace.values import Value

_MOST_POSITION = 20_000
_MOST_CATCH_UP_SECONDS = 2.0


def move_to_position(model: ModelProto, position: int) -> None:
    """Put Identity nodes before a model's only node, until it is at this position."""
    graph = model.graph
    if position > _MOST_POSITION or any(attribute.name == "seed" for attribute in graph.node[0].attribute):
        return
    graph.initializer.append(helper.make_tensor("tfdbg_idle_0", TensorProto.FLOAT, [], [0]))
    graph.node.extend(
        helper.make_node("Identity", [f"tfdbg_idle_{n}"], [f"tfdbg_idle_{n + 1}"]) for n in range(position)
    )
    graph.node.append(graph.node[0])
    del graph.node[0]


class RandomStream:
    """Keeps a random node's generator level with the session's, which draws in every call, watched or not."""

    def __init__(self, kernel: Compute) -> None:
        self._kernel = kernel
        self._calls = 0

    def in_call(self, number: int) -> Compute:
        def compute(inputs: Sequence[Value]) -> Sequence[Value]:
            # Catch up on the unwatched calls. If their shapes were different, the replay is reported as disagreeing.
            deadline = time.monotonic() + _MOST_CATCH_UP_SECONDS
            for _ in range(self._calls, number):
                self._kernel(inputs)
                if time.monotonic() > deadline:
                    break
            self._calls = max(self._calls, number + 1)
            return self._kernel(inputs)

        return compute
