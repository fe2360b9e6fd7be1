"""Follows a NaN or an Inf that only the real run has into the optimised graph, which is the one that really ran."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from tfdbg_cli.trace.model import OPTIMIZED_SCOPE, Alias, Node, Role, Tensor
from tfdbg_cli.trace.run import Run


def add_optimized_path(run: Run, optimized: Run, results: Mapping[Tensor, Tensor], nodes: Mapping[Node, Node]) -> None:
    """Copy the kernels that carried the fault into the run, where the search for origins follows it as any other.

    `results` maps each faulty result of the run to the same output of `optimized`, and `nodes` maps each of its
    kernels to the node to show for it.
    """
    path = _nonfinite_ancestors(list(results.values()))
    copies = {feed: run.feeds[name] for name, feed in optimized.feeds.items()}

    def copy_of(tensor: Tensor) -> Tensor:
        if tensor not in copies:
            copies[tensor] = _same_weight(run, tensor) or _renamed(tensor)
        return copies[tensor]

    for tensor in optimized.tensors:
        if tensor not in path:
            continue
        copy_of(tensor).aliases = [replace(alias, tensor=copy_of(alias.tensor)) for alias in tensor.aliases]
        kernel = tensor.producer
        if kernel is None:
            run.tensors.append(copy_of(tensor))
        elif copy_of(tensor).producer is None:
            inputs, outputs = list(map(copy_of, kernel.inputs)), list(map(copy_of, kernel.outputs))
            run.add(replace(kernel, node=nodes[kernel.node], inputs=inputs, outputs=outputs))
    for result, output in results.items():
        result.aliases = [Alias(copy_of(output), exact=False)]
    run.disagreement = (
        f"The node-by-node replay does not have this fault. The tensors under {OPTIMIZED_SCOPE}/ are from "
        "a second pass over the optimised graph. The results are the real run's; every other tensor is the replay's."
    )


def _nonfinite_ancestors(pending: list[Tensor]) -> set[Tensor]:
    found = set(pending)
    while pending:
        sources = {source for source in pending.pop().sources() if source not in found and source.is_nonfinite()}
        found |= sources
        pending += sources
    return found


def _same_weight(run: Run, tensor: Tensor) -> Tensor | None:
    """An optimiser may fold other numbers into a weight and keep its name."""
    weight = run.graph.weights.get(tensor.name) if tensor.role is Role.WEIGHT else None
    return weight if weight and np.array_equal(weight.value(), tensor.value()) else None


def _renamed(tensor: Tensor) -> Tensor:
    name = f"{OPTIMIZED_SCOPE}/{tensor.name}"
    return replace(tensor, name=name, producer=None, aliases=(), load=lambda _: tensor.value())
