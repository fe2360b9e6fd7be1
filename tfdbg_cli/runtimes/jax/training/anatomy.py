"""Finds the loss, each weight's gradient and the learning rate among a jitted function's variables.

A jaxpr names none of them, so they are known by how data flows. What has more than one reading is left out.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass

import numpy as np
from jax.extend.core import JaxprEqn, Var

from tfdbg_cli.runtimes.jax import internals
from tfdbg_cli.runtimes.jax.training.data_flow import data_flow_of
from tfdbg_cli.runtimes.jax.training.operations import Operation, Operations, Slot

# The inputs and gradients that reach a variable with their shape unchanged, and through how many operations each does.
Distances = dict[Slot, int]


@dataclass(frozen=True)
class Weight:
    name: str
    gradient: Slot
    argument: int | None  # its position among the function's inputs
    result: int | None  # the position of its new value among the results


@dataclass(frozen=True)
class Anatomy:
    weights: Sequence[Weight]
    is_complete: bool  # every gradient was matched with its weight
    loss: Slot | None
    rate: Slot | None


def anatomy_of(operations: Operations, input_names: Sequence[str], output_names: Sequence[str]) -> Anatomy:
    gradients, read, distances = _follow(operations)
    loss = _loss(operations)
    weights: dict[Slot, Weight] = {}  # by gradient
    updates = sorted(
        (distances[slot][argument], position, argument, gradient)
        for position, slot in enumerate(operations.outputs)
        if (argument := _source(operations, slot, distances, read)) is not None
        and (gradient := _source(operations, slot, distances, gradients)) is not None
    )
    for _, position, argument, gradient in updates:  # the nearest is the weight, and a farther one its moving average
        weights.setdefault(gradient, Weight(input_names[argument], gradient, argument, position))
    for position, slot in enumerate(operations.outputs):
        gradient = _source(operations, slot, distances, gradients)
        if not updates and gradient is not None and gradient not in weights:
            owner = _owner(operations, output_names[position], gradient, {slot: input_names[slot] for slot in read})
            if owner is not None or operations.producers[gradient].is_backward:
                name = output_names[position] if owner is None else input_names[owner]
                weights[gradient] = Weight(name, gradient, owner, None)
    # A loop that sums gradients may also sum losses, which are scalars.
    expected = {slot for slot in gradients if operations.producers[slot].is_backward or operations.shape(slot)}
    found = sorted(weights.values(), key=lambda weight: weight.argument or 0)
    rates = (rate_of(operations, weight.result, weight.argument) for weight in found)
    rate = next((rate for rate in rates if rate is not None), None)
    loss, found = _without_scale(operations, loss, found)
    return Anatomy(found, expected <= weights.keys(), loss, rate)


def rate_of(operations: Operations, result: int | None, argument: int | None) -> Slot | None:
    """The scalar by which an update of the form `weight - rate * direction` multiplies its direction."""
    if result is None or argument is None:
        return None
    update = operations.producers.get(operations.original(operations.outputs[result]))
    if update is None or update.name not in ("add", "sub"):
        return None
    changes = [slot for slot in map(operations.original, update.inputs) if slot != argument]
    step = operations.producers.get(changes[0]) if len(changes) == 1 else None
    while step and not step.transforms and step.name in ("mul", "div", "neg"):
        operands = list(map(operations.original, step.inputs))
        if step.name == "mul":
            factors = [slot for slot in operands if _is_setting(operations, slot)]
            if len(factors) == 1 and not _is_sign(operations, factors[0]):
                return factors[0]
            operands = [slot for slot in operands if operations.shape(slot)]
            if len(operands) != 1:
                return None
        step = operations.producers.get(operands[0])
    return None


def _is_setting(operations: Operations, slot: Slot) -> bool:
    """Whether it is a scalar that was computed from scalars alone, as a schedule is and a clipping factor is not."""
    sources = [source for operation in operations.needed_for([slot]) for source in operation.inputs]
    return not any(map(operations.shape, (slot, *sources)))


def _is_sign(operations: Operations, slot: Slot) -> bool:
    """Optax turns descent into a separate `scale(-1)` in some chains."""
    return slot in operations.constants and float(np.asarray(operations.constants[slot])) == -1


def _follow(operations: Operations) -> tuple[set[Slot], set[Slot], dict[Slot, Distances]]:
    """The gradients that leave the backward pass, the inputs that it differentiates, and where both of them go."""
    distances = {slot: {slot: 0} for slot in operations.inputs if operations.is_float(slot)}
    gradients: set[Slot] = set()
    read: set[Slot] = set()
    returned = set(operations.outputs)
    for operation in operations.in_order:
        operands = [distances.get(slot, {}) for slot in operation.inputs]
        makes_gradients = operation.is_backward or _sums_gradients(operation)
        if makes_gradients or operation.is_forward:
            read.update(source for sources in operands for source in sources if source not in gradients)
        else:
            distances.update(zip(operation.outputs, _through(operation.eqn, operands), strict=True))
        if makes_gradients:
            for slot in filter(operations.is_float, operation.outputs):
                is_used = any(not (reader.transforms or reader.is_backward) for reader in operations.readers[slot])
                if is_used or slot in returned:
                    gradients.add(slot)
                    distances[slot] = {slot: 0}
    return gradients, read, distances


def _sums_gradients(operation: Operation) -> bool:
    """Whether it is a loop over micro-batches, which computes gradients and does not apply them."""
    if operation.name != "scan" or operation.transforms:
        return False
    flow = data_flow_of(operation.eqn.params["jaxpr"])
    return flow.differentiates and not flow.updates


def _through(eqn: JaxprEqn, operands: Sequence[Distances]) -> list[Distances]:
    results: list[Distances] = [{} for _ in eqn.outvars]
    bodies = [body for body in internals.jaxprs_in_params(eqn.params) if len(body.outvars) == len(results)]
    for body in bodies:
        known = dict(zip(reversed(body.invars), reversed(operands), strict=False))
        for inner in body.eqns:
            given = [known.get(atom, {}) if isinstance(atom, Var) else {} for atom in inner.invars]
            known.update(zip(inner.outvars, _through(inner, given), strict=True))
        for result, atom in zip(results, body.outvars, strict=True):
            _merge(result, known.get(atom, {}) if isinstance(atom, Var) else {})
    if not bodies:
        for result, var in zip(results, eqn.outvars, strict=True):
            for atom, sources in zip(eqn.invars, operands, strict=True):
                if getattr(atom.aval, "shape", None) == getattr(var.aval, "shape", None):
                    _merge(result, sources)
    return results


def _merge(result: Distances, sources: Distances) -> None:
    for source, distance in sources.items():
        result[source] = min(distance + 1, result.get(source, distance + 1))


def _source(
    operations: Operations, slot: Slot, distances: dict[Slot, Distances], candidates: Collection[Slot]
) -> Slot | None:
    """The one candidate that reaches the variable. Clipping mixes all the scalars, so among those it is the nearest."""
    found = sorted((distance, source) for source, distance in distances.get(slot, {}).items() if source in candidates)
    if len(found) > 1 and (operations.shape(slot) or found[0][0] == found[1][0]):
        return None
    return found[0][1] if found else None


def _owner(operations: Operations, output_name: str, gradient: Slot, inputs: dict[Slot, str]) -> Slot | None:
    """The input of a returned gradient: it has the same shape, and the same path within its argument."""
    paths = {
        slot: name.partition("/")[2]
        for slot, name in inputs.items()
        if operations.shape(slot) == operations.shape(gradient)
    }
    owners = [slot for slot, path in paths.items() if path and output_name.endswith(f"/{path}")]
    owners = owners or list(paths)
    return owners[0] if len(owners) == 1 else None


def _loss(operations: Operations) -> Slot | None:
    """The backward pass begins by differentiating the loss's last operation, and has that operation's site."""
    backward = [operation for operation in operations.in_order if operation.is_backward]
    if not backward:
        return None
    derivatives: set[Slot] = set()  # these are computed with the forward pass, at the same sites
    loss = None
    for operation in reversed(operations.in_order):
        for slot in operation.outputs:
            readers = operations.readers[slot]
            is_derivative = readers and all(r.is_backward or derivatives.issuperset(r.outputs) for r in readers)
            if is_derivative and slot not in operations.outputs:
                derivatives.add(slot)
        scalars = [slot for slot in operation.outputs if operations.is_float_scalar(slot) and slot not in derivatives]
        if operation.is_forward and operation.site == backward[0].site and scalars:
            loss = scalars[0] if len(scalars) == 1 else None
            break
    # Differentiating a sum takes no operation, so what was found may be only the last term.
    while loss is not None:
        sums = [reader for reader in operations.readers[loss] if reader.is_forward and reader.name in ("add", "sub")]
        if not sums:
            break
        loss = sums[0].outputs[0] if len(sums) == 1 and operations.is_float_scalar(sums[0].outputs[0]) else None
    return loss


def _without_scale(
    operations: Operations, loss: Slot | None, weights: Sequence[Weight]
) -> tuple[Slot | None, list[Weight]]:
    """Move on to the true gradients, if the program divides them by a loss scale or by its count of micro-batches."""
    product = operations.producers.get(loss) if loss is not None else None
    factors = product.inputs if product and product.name == "mul" else ()
    unscaled = []
    for weight in weights:
        division = _division_of(operations, weight.gradient)
        others = [slot for slot in factors if division and not _is_same(operations, slot, division.inputs[1])]
        if division and len(others) == 1:
            loss = others[0]
        if division and (len(others) == 1 or not operations.producers[weight.gradient].is_backward):
            weight = Weight(weight.name, division.outputs[0], weight.argument, weight.result)
        unscaled.append(weight)
    return loss, unscaled


def _division_of(operations: Operations, slot: Slot) -> Operation | None:
    """The division by a scalar that is the variable's only use, but for a cast."""
    readers = operations.readers[slot]
    if len(readers) != 1:
        return None
    if readers[0].name == "convert_element_type":
        return _division_of(operations, readers[0].outputs[0])
    is_division = readers[0].name == "div" and _is_setting(operations, operations.original(readers[0].inputs[1]))
    return readers[0] if is_division else None


def _is_same(operations: Operations, one: Slot, other: Slot) -> bool:
    one, other, constants = operations.original(one), operations.original(other), operations.constants
    if one in constants and other in constants:
        return bool(np.array_equal(constants[one], constants[other]))
    return one == other
