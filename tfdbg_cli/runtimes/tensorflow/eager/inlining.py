"""Shows a `tf.function` that an eager step calls as part of that step."""

from collections.abc import Mapping
from contextlib import suppress
from typing import TypeVar

import tensorflow as tf

from tfdbg_cli.runtimes.compiled.replayed import place_faults
from tfdbg_cli.runtimes.eager.builder import RunBuilder
from tfdbg_cli.runtimes.eager.inline import InlineTracer
from tfdbg_cli.runtimes.graph.agreement import adopt_results
from tfdbg_cli.runtimes.graph.tracer import NodeFailed
from tfdbg_cli.runtimes.tensorflow import kernels
from tfdbg_cli.runtimes.tensorflow.eager.ops import EagerOps
from tfdbg_cli.runtimes.tensorflow.graph.function_call import FunctionCall
from tfdbg_cli.runtimes.tensorflow.internals import (
    EagerTensor,
)
from tfdbg_cli.trace.model import Execution, Node, Tensor
from tfdbg_cli.trace.values import all_finite

Key = TypeVar("Key")


def call_inline(call: FunctionCall, node: Node, builder: RunBuilder, ops: EagerOps) -> list[EagerTensor]:
    """Call the function as a part of the open run, and return or raise as it does.

    It is replayed op by op if the plan asks for every op, or if it read or made a non-finite value. Otherwise it is
    shown as the one `node`.
    """
    run = builder.run
    stored: dict[str, Tensor] = {}
    traced = None
    edits, first_execution = dict(run.edits), len(run.executions)
    try:
        for name, native in call.arguments.items():
            is_variable = native.dtype is tf.resource and name in call.variables
            stored[name], value = ops.variable(native) if is_variable else (ops.tensor_of(native), native)
            stored[name].cached_value = kernels.to_value(value)
        if builder.reporting or builder.plan.strict or _is_suspect(call, stored):
            traced = _replay(call, builder, stored)
    except NodeFailed as failure:
        if not _same_edits(edits, run.edits) and failure.__cause__:
            raise failure.__cause__ from None
    except Exception as error:
        run.notice(f"{call.label} is not seen inside: {error}")
    if traced is None or _same_edits(edits, run.edits):
        results = call.run()
        outputs = _adopt(call, results, traced, builder, node, stored)
        if traced is not None and run.disagreement:
            with suppress(Exception):  # the fault is still reported, with only a lead for its place
                if compiler := call.compiler():
                    place_faults(run, run.executions[first_execution:], list(outputs.values()), compiler)
    else:
        results = call.package({name: tensor.value().copy() for name, tensor in traced.items()})
        outputs = traced
    for name, native in zip(call.output_names, results, strict=True):
        if native.dtype is not tf.resource:
            ops.made(native, outputs[name])
    for name in outputs.keys() - call.output_names:
        ops.made(call.arguments[name], outputs[name])
    return results


def _replay(call: FunctionCall, builder: RunBuilder, stored: Mapping[str, Tensor]) -> Mapping[str, Tensor]:
    for notice in call.notices:
        builder.run.notice(notice)
    call.nodes()  # this sets the phases of the nodes
    return call.trace_from(InlineTracer(builder, stored), stored)


def _is_suspect(call: FunctionCall, stored: Mapping[str, Tensor]) -> bool:
    with suppress(Exception):  # `call.run` raises it again when the result is needed
        values = call.outputs(call.run()).values()
        return any(tensor.finite is False for tensor in stored.values()) or not all(map(all_finite, values))
    return True


def _same_edits(before: Mapping[Key, object], now: Mapping[Key, object]) -> bool:
    return before.keys() == now.keys() and all(before[key] is now[key] for key in now)


def _adopt(
    call: FunctionCall,
    results: list[EagerTensor],
    traced: Mapping[str, Tensor] | None,
    builder: RunBuilder,
    node: Node,
    stored: Mapping[str, Tensor],
) -> Mapping[str, Tensor]:
    """The Tensors of the real results: the replay's where they agree, or with no replay, the outputs of `node`."""
    run, real = builder.run, call.outputs(results)
    if traced is None:
        outputs = {name: Tensor.of(name, value) for name, value in real.items()}
        for name in outputs.keys() & call.variables:
            outputs[name].version = stored[name].version + 1
        natives = [None] * len(stored), [None] * len(outputs)
        for tensor in outputs.values():
            tensor.finite = all_finite(tensor.value())
        builder.add(Execution(node, list(stored.values()), list(outputs.values())), *natives)
        return outputs
    count = len(run.results)
    adopt_results(run, real, traced)
    adopted, run.results = run.results[count:], run.results[:count]
    for tensor in adopted:
        tensor.finite = not tensor.is_nonfinite()
    return dict(zip(real, adopted, strict=True))
