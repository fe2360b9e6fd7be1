"""Ranks the nodes of a float32 model by the harm that narrowing each would do, from a few traced runs.

The ranking only says what to try first. Whether a choice is good enough is always decided by running it.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass

from tfdbg_cli.analysis.diff.metrics import MAX_ERROR
from tfdbg_cli.analysis.diff.search import fetch_values
from tfdbg_cli.analysis.precision.layers import layer_errors
from tfdbg_cli.analysis.precision.risks import assess, nodes_to_keep, range_risks
from tfdbg_cli.core.progress import progress_step
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.conversion import Converter, Scheme, Values
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run

_LONGEST_FEEDER_CHAIN = 3


@dataclass(frozen=True)
class Group:
    """Nodes that remove one source of error if they stay in float32 together."""

    nodes: frozenset[str]
    error: float  # relative, where it arises


def nodes_near_overflow(converter: Converter, feeds: Sequence[Values]) -> set[str]:
    """These stay in float32 whatever the measured error, since another input may be somewhat larger."""
    names: set[str] = set()
    for done, feed in enumerate(feeds if converter.dtype != "int8" else ()):
        with progress_step("Measuring ranges", done, len(feeds)):
            run = converter.trace(feed, Plan(Level.STATISTICS))
            groups = nodes_to_keep(run, range_risks(run, converter.dtype), converter.dtype)
        names.update(node.name for group in groups for node in group)
    return names


def sensitive_groups(
    converter: Converter, scheme: Scheme, costs: Mapping[str, int], feeds: Sequence[Values]
) -> list[Group]:
    """Groups that cover all the nodes in `costs`, the most sensitive first."""
    errors: dict[frozenset[str], float] = defaultdict(float)
    for done, feed in enumerate(feeds):
        with progress_step("Ranking the nodes", done, len(feeds)):
            run = converter.trace(feed, Plan(Level.VALUES))
            is_int8 = converter.dtype == "int8"
            for names, error in _int8_errors(run, scheme, costs) if is_int8 else _float_errors(run, converter.dtype):
                if nodes := frozenset(name for name in names if name in costs):
                    errors[nodes] = max(errors[nodes], error)
    # No run showed these, as with the nodes of a branch that was not taken.
    ranked = {name for nodes in errors for name in nodes}
    errors |= {frozenset([name]): 0.0 for name in costs if name not in ranked}
    return sorted((Group(*entry) for entry in errors.items()), key=lambda group: -group.error)


def _float_errors(run: Run, dtype: str) -> Iterator[tuple[Collection[str], float]]:
    found = assess(run, dtype)
    risks = [*found.risks, *found.safe]
    for risk, nodes in zip(risks, nodes_to_keep(run, risks, dtype), strict=True):
        # The error of one tensor's rounding says little of its effect, so any hazard outranks it.
        yield [node.name for node in nodes], (risk.error or 0) + (MAX_ERROR if risk.hazard else 0)


def _int8_errors(run: Run, scheme: Scheme, costs: Mapping[str, int]) -> Iterator[tuple[Collection[str], float]]:
    fetch_values(run)
    executions = [execution for execution in run.executions if execution.node.name in costs]
    for layer in layer_errors(executions, scheme.per_channel, scheme.weight_bits):
        yield [layer.execution.node.name, *_weightless_feeders(layer.execution, costs)], layer.error


def _weightless_feeders(execution: Execution, costs: Mapping[str, int]) -> Iterator[str]:
    """An int8 activation or pooling before a layer would round that layer's input, even if the layer were float32."""
    level = [execution]
    for _ in range(_LONGEST_FEEDER_CHAIN):
        makers = (tensor.producer for reader in level for tensor in reader.inputs if tensor.producer)
        level = [maker for maker in makers if costs.get(maker.node.name) == 0]
        yield from (maker.node.name for maker in level)
