"""Compares what the devices are given by a training step that `pmap` or `shard_map` spreads over them."""

from collections import Counter
from collections.abc import Iterator

import jax
import numpy as np
from jax.extend.core import Jaxpr, JaxprEqn

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.arrays import Native, aval_of, is_key, is_readable
from tfdbg_cli.runtimes.jax.internals import Dispatch, jaxprs_in_params
from tfdbg_cli.trace.facts import DevicesStepping
from tfdbg_cli.trace.raw_stack import capture_stack
from tfdbg_cli.trace.values import Value, is_inexact, name_of_dtype, sampled

_SMALLEST_BATCH = 3  # elements for each device; fewer are a key, a count or a rate


def devices_stepping(dispatch: Dispatch) -> DevicesStepping | None:
    """None unless the function computes gradients on each of several devices."""
    jaxpr = dispatch.jaxpr.jaxpr
    mapped = next((eqn for eqn in jaxpr.eqns if eqn.primitive.name == "shard_map"), None)
    if mapped is None or mapped.params["mesh"].size < 2:
        return None
    inner = list(_equations(mapped.params["jaxpr"]))
    if not any("transpose" in internals.scopes_and_transforms(eqn.source_info.name_stack)[1] for eqn in inner):
        return None
    exchanged = {aval_of(var).shape for eqn in inner if eqn.primitive.name.startswith("psum") for var in eqn.outvars}
    returned = Counter((aval_of(var).shape, aval_of(var).dtype) for var in jaxpr.outvars)
    names = dict(enumerate(dispatch.argument_names))
    weights, batch, shares_gradients = {}, [], False
    for position, (var, argument) in enumerate(zip(jaxpr.invars, dispatch.arguments, strict=True)):
        whole = aval_of(var)
        if var not in mapped.invars or is_key(whole.dtype):
            continue
        own = aval_of(mapped.params["jaxpr"].invars[mapped.invars.index(var)])
        is_state = returned[whole.shape, whole.dtype] > 0
        is_matrix = sum(size > 1 for size in own.shape) > 1 and is_inexact(name_of_dtype(own.dtype))
        if is_state and is_matrix:
            weights[names.get(position, f"argument {position}")] = _samples(argument, own.shape)
            shares_gradients |= own.shape in exchanged or own.shape[1:] in exchanged
        elif not is_state and own.size >= _SMALLEST_BATCH:
            batch.append(_samples(argument, own.shape))
    return DevicesStepping(capture_stack(), mapped.params["mesh"].size, weights, batch, shares_gradients)


def _equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    for eqn in jaxpr.eqns:
        yield eqn
        for body in jaxprs_in_params(eqn.params):
            yield from _equations(body)


def _samples(array: Native, shape: tuple[int, ...]) -> list[Value]:
    """A sample of each device's part, which has this shape. Parts that are known to be equal get only one."""
    if is_readable(array) and isinstance(array, jax.Array) and array.sharding.shard_shape(array.shape) == shape:
        return [sampled(np.asarray(shard.data)) for shard in array.addressable_shards]
    parts = [np.asarray(array)]
    for axis, size in enumerate(shape):
        parts = [part for whole in parts for part in np.split(whole, whole.shape[axis] // size, axis)]
    return list(map(sampled, parts))
