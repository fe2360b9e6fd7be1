"""Writes the compiled kernels, and a script that launches one of them with TVM alone."""

from pathlib import Path

from tfdbg_cli.core.errors import Unsupported, describe_exception
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.runtimes.tvm.launches import Relaunch
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Reproduction, Run

_FAULT = "not finite"
_SCRIPT = '''"""Launches one compiled kernel on the inputs that it had."""

from pathlib import Path

import numpy as np
import tvm

here = Path(__file__).resolve().parent
symbol = {symbol!r}
kernel = tvm.runtime.load_module(str(here / "kernels.so"))[symbol]
stored = np.load(here / "inputs.npz")
args = [
{args}]

kernel(*args)

for position in {writes!r}:
    result = args[position].numpy().astype(np.float64)
    if not np.isfinite(result).all():
        nan, inf = np.isnan(result).sum(), np.isinf(result).sum()
        raise SystemExit(f"{{symbol}} is {fault}: {{nan}} NaN and {{inf}} Inf among {{result.size}} elements")
print(f"{{symbol}} is finite")
'''


def export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    launch, name = execution.rerun, execution.node.name
    modules = run.subject.machine.module.imports
    library = None
    if isinstance(launch, Relaunch):
        library = next((module for module in modules if module.implements_function(launch.symbol)), None)
    if library is None or not isinstance(launch, Relaunch):
        raise Unsupported(f"{name} is not a compiled kernel that ran; choose one before or after it.")
    try:
        library.export_library(str(folder / "kernels.so"))
    except Exception as error:
        raise Unsupported(f"TVM could not write its kernels: {describe_exception(error)}") from error
    inputs = {f"input_{at}": tensor.value() for at, tensor in zip(launch.reads, execution.inputs, strict=True)}
    args = []
    for position, arg in enumerate(launch.args):
        if position in launch.reads:
            args.append(f"tvm.runtime.tensor(stored['input_{position}'].astype({str(arg.dtype)!r}))")
        elif position in launch.writes:
            args.append(f"tvm.runtime.empty({arg.shape!r}, {str(arg.dtype)!r})")
        elif isinstance(arg, int | float):
            args.append(repr(arg))
        else:
            raise Unsupported(f"{name} takes a {type(arg).__name__}, which cannot be written as source.")
    lines = "".join(f"    {arg},\n" for arg in args)
    source = _SCRIPT.format(symbol=launch.symbol, args=lines, writes=list(launch.writes), fault=_FAULT)
    return write_and_run(folder, source, inputs, _FAULT)
