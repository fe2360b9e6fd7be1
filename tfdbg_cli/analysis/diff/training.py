"""Finds a gradient or an update that only one of two training runs has. No pair of tensors can show that."""

from collections.abc import Iterator
from dataclasses import dataclass

from tfdbg_cli.analysis.diff.culprits.culprit import Culprit
from tfdbg_cli.analysis.diff.flow import is_weight_or_literal
from tfdbg_cli.analysis.diff.layout import size_of
from tfdbg_cli.analysis.diff.pairing import Pairing
from tfdbg_cli.analysis.findings import CauseCode
from tfdbg_cli.analysis.origin.lineage import ancestors
from tfdbg_cli.core.names import first_few
from tfdbg_cli.trace.model import Execution, Phase, Role, Tensor
from tfdbg_cli.trace.ops.details import detach_node, detached_at
from tfdbg_cli.trace.run import Run

_MOST_NAMED = 3


@dataclass(frozen=True)
class _Training:
    """What one run did to its weights. The keys are the weights' names."""

    run: Run
    gradients: dict[str, Tensor]
    updates: dict[str, Tensor]

    @classmethod
    def of(cls, run: Run) -> "_Training":
        gradients = {
            result.gradient_of.name: result
            for result in run.results
            if result.role is Role.GRADIENT and result.gradient_of
        }
        # A graph does not say which tensors are gradients, so there any write to a weight counts.
        weights = gradients.keys() if gradients else run.graph.weights.keys()
        updates = {result.name: result for result in run.results if result.version and result.name in weights}
        return cls(run, gradients, updates)

    @property
    def trains(self) -> bool:
        """The run's kind cannot tell, since a forward pass that might be differentiated already counts as training.

        An optimizer that finds no gradients runs no op, so only its learning rate shows that it was stepped.
        """
        has_stepped = self.run.health is not None and self.run.health.lr is not None
        return has_stepped or any(execution.node.phase is not Phase.FORWARD for execution in self.run.executions)


def missing_training(pairing: Pairing) -> Culprit | None:
    """A missing gradient comes before a missing update, which it would also cause."""
    subject, reference = _Training.of(pairing.subject), _Training.of(pairing.reference)
    same_runtime = subject.run.runtime.name == reference.run.runtime.name
    # Only some runtimes say which results are gradients, so across two runtimes both must have said so.
    if not (subject.trains and reference.trains and (same_runtime or (subject.gradients and reference.gradients))):
        return None
    paired = {tensor for pair in pairing.results for tensor in (pair.subject, pair.reference)}
    orders = ((subject, reference), (reference, subject))
    for here, there in orders:
        if here.updates and not here.gradients:
            continue  # a graph, which has gradients that it does not show
        twins = {name: _twin(gradient.gradient_of, there.run, here.run) for name, gradient in there.gradients.items()}
        # A side may hold the same numbers in other weights, as in one fused projection against three.
        splits_otherwise = not paired.issuperset(here.gradients.values())
        lacking = {
            name: twin
            for name, twin in twins.items()
            if (twin.name not in here.gradients if twin else not (splits_otherwise or there.gradients[name] in paired))
        }
        if lacking:
            return _missing_gradient(here.run, there, lacking, here is reference)
    for here, there in orders:
        if not (same_runtime or here.updates) or bool(here.gradients) != bool(there.gradients):
            continue
        twins = {name: _twin(update, there.run, here.run) for name, update in there.updates.items()}
        if kept := {name: twin for name, twin in twins.items() if twin and twin.name not in here.updates}:
            update, names = there.updates[next(iter(kept))], first_few(list(kept), _MOST_NAMED)
            code, on_reference = CauseCode.MISSING_UPDATE, there is reference
            reason = "Only {here} updates {0}. "
            if not here.updates:
                reason += "{there} updates no weight in this step."
            elif here.gradients:
                reason += "{there} computes the gradient too, but its optimizer leaves the weight out."
            else:
                reason += "{there} reads the weight, but leaves it unchanged."
            return Culprit(update.producer, update, code, reason, (names,), on_reference, is_measured=False)
    return _missing_from_results(pairing, subject, reference) if same_runtime else None


def _missing_from_results(pairing: Pairing, subject: _Training, reference: _Training) -> Culprit | None:
    """A pure step, as JAX's is, returns its new weights or its gradients as plain results.

    So look for a result that the backward pass reaches on one side only. That is not enough, since a gradient may be
    written by hand: on the other side, the result must also be an input passed on, or be made from zeros.
    """
    reached = _after_backward(subject.run) | _after_backward(reference.run)
    for pair in pairing.results:
        if (pair.subject in reached) == (pair.reference in reached):
            continue
        on_reference = pair.subject in reached
        lacking, trained = (pair.reference, pair.subject) if on_reference else (pair.subject, pair.reference)
        here, there = (reference, subject) if on_reference else (subject, reference)
        original = pairing.originals[lacking]
        if original.producer is None and original.role in (Role.FEED, Role.WEIGHT):
            code, reason = CauseCode.MISSING_UPDATE, "Only {here} updates {0}. {there} returns it unchanged."
            maker = pairing.originals[trained].producer
            return Culprit(maker, trained, code, reason, (original.name,), not on_reference, is_measured=False)
        alike = _ancestors_of_its_shape(lacking)
        if not any(tensor.producer and _range(tensor) == (0, 0) for tensor in alike):
            continue
        stored = set(here.run.stored()).intersection(alike)
        for weight in (tensor for tensor in alike if tensor in stored):
            if any(_without_gradient(here.run, [weight])):
                return _missing_gradient(here.run, there, {weight.name: weight}, on_reference)
        code, reason = CauseCode.MISSING_GRADIENT, "Only {here} computes a gradient for {0}. {there} has zeros for it."
        maker = pairing.originals[trained].producer
        return Culprit(maker, trained, code, reason, (trained.name,), not on_reference, is_measured=False)
    return None


def _ancestors_of_its_shape(result: Tensor) -> list[Tensor]:
    """An update works element by element, so these include the old weight and its gradient."""
    return list(ancestors([result], lambda source: source.shape == result.shape))


def _after_backward(run: Run) -> set[Tensor]:
    """The tensors that depend on a gradient. The zeros that stand in for a missing one are made from a literal."""
    reached: set[Tensor] = set()
    for tensor in (*run.tensors, *run.results):
        sources = tensor.sources()
        is_backward = tensor.producer is not None and tensor.producer.node.phase is Phase.BACKWARD
        if not reached.isdisjoint(sources) or (is_backward and not all(map(is_weight_or_literal, sources))):
            reached.add(tensor)
    return reached


def _twin(weight: Tensor | None, owner: Run, other: Run) -> Tensor | None:
    """The other run's copy of a weight: the one of the same name, or else the only one with the same range."""
    if weight is None:
        return None
    weight = owner.graph.weights.get(weight.name, weight)
    alike = [stored for stored in other.stored() if size_of(stored) == size_of(weight)]
    if named := next((stored for stored in alike if stored.name == weight.name), None):
        return named
    equal = [stored for stored in alike if _range(stored) == _range(weight)]
    return equal[0] if len(equal) == 1 and _range(weight) else None


def _range(tensor: Tensor) -> tuple[float | None, float | None] | None:
    stats = tensor.statistics()
    return (stats.min, stats.max) if stats else None


def _missing_gradient(run: Run, there: _Training, lacking: dict[str, Tensor | None], on_reference: bool) -> Culprit:
    names, code = first_few(list(lacking), _MOST_NAMED), CauseCode.MISSING_GRADIENT
    weights = [twin for twin in lacking.values() if twin]
    cut_off = list(_without_gradient(run, weights))
    if not cut_off:
        gradient = there.gradients[next(iter(lacking))]
        reason = "Only {here} computes a gradient for {0}, which {there} does not read."
        return Culprit(gradient.producer, gradient, code, reason, (names,), not on_reference, is_measured=False)
    read = {source for execution in run.executions for source in execution.inputs}
    for execution in reversed(cut_off):
        if (frame := detached_at(execution.node)) and (tensor := execution.outputs[0]) in read:
            node = detach_node(frame)
            detach = Execution(node, [tensor], [tensor], (), execution.position, run.number, run.rank, step=run.step)
            reason = "{here} detaches {0} here, so only {there} computes a gradient for {1}."
            return Culprit(detach, tensor, code, reason, (tensor.name, names), on_reference, is_measured=False)
    reader = next((execution for execution in cut_off if len(execution.inputs) > 1), cut_off[0])
    reason = "Only {there} computes a gradient for {0}. "
    if any(execution.node.phase is Phase.BACKWARD for execution in run.executions):
        reason += "In {here}, the weight is frozen, or gradients are off or stopped between this op and the loss."
    else:
        reason += "{here} runs no backward pass."
    return Culprit(reader, weights[0], code, reason, (names,), on_reference, is_measured=False)


def _without_gradient(run: Run, weights: list[Tensor]) -> Iterator[Execution]:
    """The forward ops that read these weights, and those after them that the backward pass never reached."""
    differentiated = {execution.node.forward for execution in run.executions}
    reached = set(weights)
    for execution in run.executions:
        if execution.node.phase is not Phase.FORWARD or not execution.outputs:
            continue
        sources = {*execution.inputs, *(alias.tensor for source in execution.inputs for alias in source.aliases)}
        if execution.node not in differentiated and not reached.isdisjoint(sources):
            reached.update(execution.outputs)
            yield execution
        elif not sources.isdisjoint(weights):
            yield execution
