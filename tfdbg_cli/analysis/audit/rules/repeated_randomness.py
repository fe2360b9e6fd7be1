"""`repeated-randomness`: one key, or one state of a generator, feeds two draws that training depends on."""

from collections import defaultdict
from dataclasses import dataclass, field, replace
from itertools import pairwise

from tfdbg_cli.analysis.audit.flow.calls import with_callers
from tfdbg_cli.analysis.audit.flow.draws import (
    CERTAIN,
    Draw,
    as_used,
    before_layers,
    digest_of,
    draw_of,
    is_draw,
    losses_of,
    next_layers,
)
from tfdbg_cli.analysis.audit.flow.graph import LAYER_KINDS, Flow, behind, size_of, through_all
from tfdbg_cli.analysis.audit.rule import Manual, Rule
from tfdbg_cli.trace.model import Execution, Iteration, Phase, Tensor
from tfdbg_cli.trace.ops.kinds import LINEAR_KINDS
from tfdbg_cli.trace.run import Run, RunKind

_STEPS = 8  # the training steps that are studied
_REPEATS = 3  # the steps in a row that must share a draw
_MOST_HANDED_ON = 256  # tensors of earlier runs

Drawn = list[tuple[Draw, list[Tensor]]]  # each draw, with the tensors in which it enters a run


@dataclass
class Use:
    """The training steps that used one source of random numbers at one call."""

    draw: Draw
    is_weight: bool  # it is used as a layer's fixed weights, as in a random projection
    steps: set[int] = field(default_factory=set)


class RepeatedRandomness(Rule):
    name = "repeated-randomness"
    manual = Manual(
        summary="One key, or one state of a generator, feeds two random draws of training.",
        explanation="A key that is used again gives the same numbers, and so does a generator that is seeded again. "
        "The model then meets one fixed dropout mask or noise pattern, and learns it. The rule compares the keys, or "
        "the numbers drawn, within each step and between steps, and counts only the draws that a gradient depends on. "
        "Recomputation, and fixed noise for an evaluation, are correct.",
        before="""
            import jax
            import jax.numpy as jnp
            key, w, x = jax.random.key(0), jnp.ones(4), jnp.ones((8, 4))
            update = jax.jit(lambda w, x: w - 0.01 * jax.grad(lambda w: ((x @ w) ** 2).mean())(w))
        """,
        wrong="""
            for step in range(5):
                w = update(w, x + jax.random.normal(key, x.shape))
        """,
        right="""
            for step in range(5):
                key, subkey = jax.random.split(key)
                w = update(w, x + jax.random.normal(subkey, x.shape))
        """,
    )

    def __init__(self) -> None:
        super().__init__()
        self._steps: dict[tuple[int | None, Iteration], int] = {}  # counts the steps that were heard
        self._drawn: Drawn = []  # in the open run
        self._handed_on: defaultdict[tuple[tuple[int, ...], bytes], list[Draw]] = defaultdict(list)
        self._uses: dict[tuple[object, bytes], Use] = {}
        self._shared: defaultdict[tuple[object, object], set[int]] = defaultdict(set)  # steps, by pair of calls

    def node_finished(self, run: Run, execution: Execution) -> None:
        if len(self._steps) < _STEPS and is_draw(execution) and (draw := draw_of(execution)):
            self._drawn.append((draw, list(execution.outputs)))

    def run_finished(self, run: Run) -> None:
        drawn, self._drawn = self._drawn, []
        if len(self._steps) >= _STEPS or not (drawn or self._handed_on):
            return
        flow = Flow.of(run)
        drawn = [*self._arrivals(run), *((as_used(flow, draw, tensors), tensors) for draw, tensors in drawn)]
        if run.kind is not RunKind.TRAINING or not flow.training:
            self._hand_on(flow, drawn)
            return
        self._handed_on.clear()
        depth = _depth_of_training_loop(run)
        by_step: defaultdict[Iteration, Drawn] = defaultdict(list)
        for draw, tensors in drawn:
            by_step[tensors[0].iteration[:depth]].append((draw, tensors))
        for iteration, of_step in list(by_step.items())[:_STEPS] or [((), [])]:
            if len(iteration) == depth:  # a draw outside the loop is fixed for all its steps on purpose, or is split up
                self._study_step(flow, self._steps.setdefault((run.step, iteration), len(self._steps)), of_step)

    def _study_step(self, flow: Flow, step: int, drawn: Drawn) -> None:
        by_source: defaultdict[bytes, Drawn] = defaultdict(list)
        for draw, tensors in drawn:
            if not flow.training.isdisjoint(tensors):
                by_source[draw.source].append((draw, tensors))
                if (draw.site, draw.source) not in self._uses:
                    self._uses[draw.site, draw.source] = Use(draw, _is_used_as_weight(flow, tensors))
                self._uses[draw.site, draw.source].steps.add(step)
        for alike in by_source.values():
            for first, second in pairwise(alike[:4]):
                self._compare(flow, step, first, second)

    def _hand_on(self, flow: Flow, drawn: Drawn) -> None:
        """Remember what a run made from random numbers, so as to know it again among a later run's feeds."""
        for draw, tensors in drawn:
            if not draw.is_keyed:  # the runtimes that have generators put a step's preparation in its own run
                continue
            for tensor in before_layers(flow, tensors)[-32:]:
                value = tensor.value_or_none() if size_of(tensor) > 1 else None
                if value is not None and value.min() != value.max() and len(self._handed_on) < _MOST_HANDED_ON:
                    known = self._handed_on[tensor.shape, digest_of(value)]
                    if draw not in known:
                        known.append(draw)

    def _arrivals(self, run: Run) -> Drawn:
        shapes = {shape for shape, _ in self._handed_on}
        arrived: dict[int, tuple[Draw, list[Tensor]]] = {}
        for feed in run.feeds.values():
            if feed.shape in shapes and (value := feed.value_or_none()) is not None:
                for draw in self._handed_on.get((feed.shape, digest_of(value)), ()):
                    arrived.setdefault(id(draw), (draw, []))[1].append(feed)
        return list(arrived.values())

    def _compare(
        self, flow: Flow, step: int, first: tuple[Draw, list[Tensor]], second: tuple[Draw, list[Tensor]]
    ) -> None:
        """Judge two draws of one step that have the same source."""
        (draw, tensors), (again, later) = first, second
        if losses_of(flow, tensors).isdisjoint(losses_of(flow, later)):
            return
        steps = self._shared[draw.site, again.site]
        steps.add(step)
        # Weights that were initialised from one key meet in the first step alone.
        if len(steps) < 2 or draw.bits * len(steps) < CERTAIN:
            return
        layers, later_layers = next_layers(flow, tensors), next_layers(flow, later)
        is_deeper = not set(flow.onward([layer.outputs[0] for layer, _ in layers], through_all)).isdisjoint(
            tensor for _, tensor in later_layers
        )
        # One mask for each time step of a recurrence, or one crop for an image and its labels, may be meant.
        is_recurrent = bool(layers) and _weights_of(layers[:1]) == _weights_of(later_layers[:1])
        if is_deeper:
            is_proved = not is_recurrent
        else:
            is_proved = draw.place.line != again.place.line and bool(layers) == bool(later_layers)
        source = "key" if draw.is_keyed else "state of the generator"
        (self.report if is_proved else self.note)(
            f"Two random draws in one step use the same {source}, so they are not independent.",
            f"In each of {len(steps)} steps, draws of shapes {draw.shape} and {again.shape} had the same {source}, and "
            "both fed the loss.",
            "Split the key, and give each draw its own." if draw.is_keyed else "Seed the generator once, at the start.",
            [replace(again.place, label="the second draw"), replace(draw.place, label="the first draw")],
        )

    def conclude(self) -> None:
        for use in self._uses.values():
            draw, count = use.draw, len(use.steps)
            if draw.bits * (count - 1) < CERTAIN:
                continue
            is_constant = any(use.steps >= set(range(step, step + _REPEATS)) for step in use.steps)
            source = "key" if draw.is_keyed else "state of the generator"
            (self.report if is_constant and not use.is_weight else self.note)(
                f"Training draws the same random numbers {'at every step' if is_constant else 'more than once'}.",
                f"{count} of {len(self._steps)} steps drew numbers of shape {draw.shape} from the same {source}, and "
                "their gradients depend on them.",
                "Split the key at each step, or fold the step's number into it."
                if draw.is_keyed
                else "Seed the generator once, before the training loop.",
                with_callers(draw.place, "the draw"),
            )


def _depth_of_training_loop(run: Run) -> int:
    """How many loops of a graph hold all its gradients and updates. Each iteration of those is a training step."""
    depths: defaultdict[Phase, set[int]] = defaultdict(set)
    for execution in run.executions:
        if execution.node.kind in LAYER_KINDS or execution.node.phase is Phase.OPTIMIZER:
            depths[execution.node.phase].add(len(execution.iteration))
    # A loop that only adds up the gradients of micro-batches has its update after it.
    return min(depths[Phase.BACKWARD] | depths[Phase.OPTIMIZER], default=0)


def _weights_of(layers: list[tuple[Execution, Tensor]]) -> list[Tensor]:
    return [behind(other) for layer, tensor in layers for other in layer.inputs[:2] if other is not tensor]


def _is_used_as_weight(flow: Flow, drawn: list[Tensor]) -> bool:
    size = max(map(size_of, drawn))
    return any(
        layer.node.kind in LINEAR_KINDS and layer.inputs[0] is not tensor and size_of(tensor) == size
        for layer, tensor in next_layers(flow, drawn)
    )


RULE = RepeatedRandomness
