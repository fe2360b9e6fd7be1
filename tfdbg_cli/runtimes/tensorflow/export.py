"""Writes one op and its operands as a script that needs only TensorFlow."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.runtimes.tensorflow import internals, kernels, variables
from tfdbg_cli.runtimes.tensorflow.internals import (
    OpDef,
)
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Reproduction, Run

_FAULT = "NaN or Inf in the result"
_SCRIPT = """\
import sys
from pathlib import Path

import numpy as np
import tensorflow as tf

NODE = {node!r}
inputs = np.load(Path(__file__).with_name("inputs.npz"))
{operands}
result = tf.raw_ops.{op}({arguments})
results = [np.asarray(output) for output in tf.nest.flatten({results}) if output is not None]
print(*results, sep="\\n")
if not all(np.isfinite(output).all() for output in results if output.dtype != object):
    sys.exit(f"{{NODE}}: {fault}")
"""


def export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    node = execution.node
    definition = internals.op_definition(node.op)
    runs_alone = definition is not None and node.kind not in (OpKind.CONTROL, OpKind.STATEFUL, OpKind.CONSTANT)
    values = [tensor.value() for tensor in execution.inputs]
    if not runs_alone or node.op in variables.OVERWRITERS or any(map(kernels.opaque_in, values)):
        raise Unsupported(f"{node.name} ({node.op}) cannot run on its own. Name an op that computes: repro NODE DIR")
    if any(argument.is_ref for argument in definition.input_arg):
        raise Unsupported(f"{node.name} updates a reference variable, which only a session has.")
    operands: list[str] = []
    arguments, written = [], []
    for argument in definition.input_arg:
        count = _length(argument, node.attributes)
        names = [f"x{len(operands) + place}" for place in range(1 if count is None else count)]
        is_variable = argument.type == tf.resource.as_datatype_enum
        for name in names:
            tensor = f'tf.cast(inputs["{name}"], {execution.inputs[len(operands)].dtype!r})'
            operands.append(f"{name} = tf.Variable({tensor})" if is_variable else f"{name} = {tensor}")
        written += names if is_variable and variables.writes_variable(node.op) else []
        given = names[0] + ".handle" * is_variable if count is None else f"[{', '.join(names)}]"
        arguments.append(f"{argument.name}={given}")
    inferred = {
        name
        for argument in definition.input_arg
        for name in (argument.type_attr, argument.number_attr, argument.type_list_attr)
    }
    arguments += [
        f"{attribute.name}={_literal(attribute.type, node.attributes[attribute.name])}"
        for attribute in definition.attr
        if attribute.name in node.attributes and attribute.name not in inferred
    ]
    source = _SCRIPT.format(
        node=node.name,
        op=definition.name,
        operands="\n".join(operands),
        arguments=", ".join(arguments),
        results=f"[{', '.join(['result', *written])}]",
        fault=_FAULT,
    )
    stored = {f"x{slot}": value.astype(bytes) if value.dtype == object else value for slot, value in enumerate(values)}
    return write_and_run(folder, source, stored, execution.error.partition(":")[0] if execution.error else _FAULT)


def _length(argument: OpDef.ArgDef, attributes: Mapping[str, Any]) -> int | None:
    """The number of tensors in an argument that is a list, or None if the argument is one tensor."""
    if argument.number_attr:
        return int(attributes[argument.number_attr])
    return len(attributes[argument.type_list_attr]) if argument.type_list_attr else None


def _literal(attribute_type: str, value: Any) -> str:
    return f"float({str(value)!r})" if attribute_type == "float" and not np.isfinite(value) else repr(value)
