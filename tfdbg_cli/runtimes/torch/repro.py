"""Writes a script that repeats one op on its saved inputs, with nothing but torch and numpy."""

import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.runtimes.torch.capture.ops import Call, NumberSlot, Slot, UnreadTensor
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.run import Reproduction, Run
from tfdbg_cli.trace.values import Value

_FAULT = "non-finite"
_HEAD = """\
from pathlib import Path

import numpy as np
import torch

saved = np.load(Path(__file__).with_name("inputs.npz"))
"""
_VERDICT = f"""\
tensors = [item for item in (result if isinstance(result, (tuple, list)) else [result]) if torch.is_tensor(item)]
nan, inf = (sum(int(test(tensor).sum()) for tensor in tensors) for test in (torch.isnan, torch.isinf))
if nan or inf:
    raise SystemExit(f"{_FAULT} result: {{nan}} NaN, {{inf}} Inf")
print("finite result")
"""


def export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    if script := _through_autograd(run, execution):
        reproduction = script.run(folder, execution)
        if reproduction.shows_fault:
            return reproduction
    script = _Script()
    script.call(execution)
    return script.run(folder, execution)


def _through_autograd(run: Run, execution: Execution) -> "_Script | None":
    """A script that runs the forward op and differentiates it, which shows a backward fault best.

    None if the values that it needs were not kept.
    """
    forward = run.executions_of(execution.node.forward) if execution.node.forward else []
    if not forward or not isinstance(call := forward[0].node.attributes, Call) or call.op.writes:
        return None
    gradient = next((tensor for tensor in run.tensors if tensor.gradient_of is forward[0].outputs[0]), None)
    if gradient is None or any(tensor.value_or_none() is None for tensor in (gradient, *forward[0].inputs)):
        return None
    script = _Script()
    script.call(forward[0], differentiate=True)
    output = "result[0]" if len(forward[0].outputs) > 1 else "result"
    inputs, incoming = ", ".join(script.differentiated), script.load(gradient, "gradient", call.device)
    script.lines.append(f"result = torch.autograd.grad({output}, [{inputs}], {incoming}, allow_unused=True)")
    return script


class _Script:
    def __init__(self) -> None:
        self.lines: list[str] = []
        self.differentiated: list[str] = []
        self._values: dict[str, Value] = {}

    def call(self, execution: Execution, differentiate: bool = False) -> None:
        call = execution.node.attributes
        if not isinstance(call, Call) or call.op.namespace != "aten":
            raise Unsupported(f"{execution.node.name} is not one of torch's own kernels, so it cannot run alone.")
        op = call.op
        positional, named = call.split([_as_list(call, index) for index in range(len(call.args))])
        shown = [self._source(argument, call, execution.inputs, differentiate) for argument in positional]
        keywords = [
            f"{name}={self._source(argument, call, execution.inputs, differentiate)}"
            for name, argument in named.items()
        ]
        source = f"torch.ops.{op.func}({', '.join([*shown, *keywords])})"
        if op.returns and not (op.is_batch_norm and op.writes):
            self.lines.append(f"result = {source}")
        else:
            self.lines += [source, f"result = {shown[op.writes[0] if op.writes else 0]}"]

    def load(self, tensor: Tensor, variable: str, device: torch.device | None) -> str:
        value = tensor.value()
        source = f'torch.from_numpy(saved["{variable}"])'
        if value.dtype.kind not in "biufc":  # bfloat16 and float8, which numpy cannot save
            value, source = value.view(f"i{value.itemsize}"), f"{source}.view(torch.{tensor.dtype})"
        if device:
            source += f".to({str(device)!r})"
        self._values[variable] = value
        self.lines.append(f"{variable} = {source}  # {tensor.name!r}: {tensor.dtype}{list(tensor.shape)}")
        return variable

    def _source(self, argument: Any, call: Call, inputs: Sequence[Tensor], differentiate: bool) -> str:
        if isinstance(argument, NumberSlot):
            argument = inputs[argument].value().item()
        elif isinstance(argument, Slot):
            variable = self.load(inputs[argument], f"x{int(argument)}", call.device_of(argument))
            if differentiate and inputs[argument].dtype.startswith(("float", "bfloat")):
                self.lines.append(f"{variable}.requires_grad_()")
                self.differentiated.append(variable)
            return variable
        if isinstance(argument, UnreadTensor):
            device = f", device={str(call.device)!r}" if call.device else ""
            return f"torch.zeros({list(argument.shape)}, dtype={argument.dtype}{device})"
        if isinstance(argument, torch.device):
            return f"torch.device({str(argument)!r})"
        if isinstance(argument, list):
            return f"[{', '.join(self._source(item, call, inputs, differentiate) for item in argument)}]"
        if isinstance(argument, float) and not math.isfinite(argument):
            return f'float("{argument}")'
        return "None" if isinstance(argument, torch.Generator) else repr(argument)

    def run(self, folder: Path, execution: Execution) -> Reproduction:
        node, frame = execution.node, execution.node.location()
        where = f" at {Path(frame.file).name}:{frame.line}" if frame else ""
        title = f"# {f'{node.name} ({node.op}){where}, torch {torch.__version__}'!r}\n"
        source = title + _HEAD + "\n".join(self.lines) + "\n\n" + _VERDICT
        fault = execution.error.partition(":")[0] + ":" if execution.error else _FAULT
        return write_and_run(folder, source, self._values, fault)


def _as_list(call: Call, index: int) -> Any:
    """An execution of a foreach op holds one tensor's arguments. Put this one back into the list that the op takes."""
    argument, kind = call.args[index], str(call.op.schema.arguments[index].type)
    return [argument] if call.op.is_foreach and "List[" in kind and not isinstance(argument, list) else argument
