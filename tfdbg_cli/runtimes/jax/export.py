"""Writes a script that repeats one primitive with JAX alone."""

import enum
from pathlib import Path

import jax
import numpy as np

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.jax.arrays import aval_of, is_key
from tfdbg_cli.runtimes.jax.primitives import Application, reorder
from tfdbg_cli.runtimes.repro_script import write_and_run
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Reproduction, Run

_FAULT = "not finite"
_SCRIPT = '''"""Repeats one JAX primitive on the inputs that it had."""

from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np

jax.config.update("jax_enable_x64", {x64})
stored = np.load(Path(__file__).with_name("inputs.npz"))
inputs = [jnp.asarray(stored[name], dtype) for name, dtype in {dtypes!r}.items()]

results = jax.tree.leaves(jax.lax.{op}_p.bind(*inputs{params}))

for result in results:
    if not jnp.isfinite(result).all():
        nan, inf = int(jnp.isnan(result).sum()), int(jnp.isinf(result).sum())
        raise SystemExit(f"{op} is {fault}: {{nan}} NaN and {{inf}} Inf among {{result.size}} elements")
print("{op} is finite")
'''


def export(run: Run, execution: Execution, folder: Path) -> Reproduction:
    node, application = execution.node, execution.rerun
    if not isinstance(application, Application):
        raise Unsupported(f"{node.name} is not one primitive that ran; choose a node inside it or before it.")
    eqn = application.eqn
    op = "add" if node.op == "add_any" else node.op
    if not hasattr(jax.lax, f"{op}_p") or any(is_key(aval_of(var).dtype) for var in eqn.invars):
        raise Unsupported(f"jax.lax has no public form of {op}; `save` writes the inputs of {node.name}.")
    values = [tensor.value() for tensor in reorder(eqn, execution.inputs)[: len(eqn.invars)]]
    inputs = {f"input_{position}": value for position, value in enumerate(values)}
    source = _SCRIPT.format(
        x64=any(value.dtype.name in ("float64", "int64", "uint64", "complex128") for value in values),
        dtypes={name: value.dtype.name for name, value in inputs.items()},
        op=op,
        params="".join(f", {name}={_source(value)}" for name, value in eqn.params.items()),
        fault=_FAULT,
    )
    return write_and_run(folder, source, inputs, _FAULT)


def _source(value: object) -> str:
    kind = type(value)
    if isinstance(value, enum.Enum) and hasattr(jax.lax, kind.__name__):
        return f"jax.lax.{kind.__name__}.{value.name}"
    if isinstance(value, np.dtype):
        return f"jnp.dtype({value.name!r})"
    if isinstance(value, np.generic):
        return _source(value.item())
    if isinstance(value, float):
        return f"float({repr(value)!r})"
    if value is None or kind in (bool, int, str):
        return repr(value)
    if isinstance(value, jax.sharding.Sharding):  # a watched run is always on one device
        return "None"
    if type(value) is tuple:
        return "(" + "".join(f"{_source(item)}, " for item in value).rstrip() + ")"
    if isinstance(value, tuple) and hasattr(jax.lax, kind.__name__):
        return f"jax.lax.{kind.__name__}({', '.join(map(_source, value))})"
    raise Unsupported(f"A parameter of type {kind.__name__} cannot be written as source; `save` writes the inputs.")
