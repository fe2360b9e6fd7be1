"""The update is not zero, and most stored elements keep their bits, step after step."""

import math
from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import ancestors, behind, kind_of, made_by, through_views
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at, subject
from tfdbg_cli.analysis.audit.training.step import SUMS, Step, Update
from tfdbg_cli.trace.facts import WeightFacts
from tfdbg_cli.trace.model import Phase, Tensor
from tfdbg_cli.trace.ops.details import Operation
from tfdbg_cli.trace.ops.kinds import OpKind

_NARROW_DTYPES = ("float16", "bfloat16")
_FEWEST_STEPS = 3
_FEWEST_ELEMENTS = 8
_MOST_OF_MODEL = 0.6  # the share of all elements that must keep their bits in every step
_NEARLY_ALL = 0.97  # the same, for one weight alone
_WARMING_UP = 1.3  # a change that has grown this much since half-way is still growing
_STEPS_TO_WAIT = 32


@dataclass(frozen=True)
class _Outcome:
    """What one update did to the sampled elements that it meant to move."""

    meant: int
    kept: int
    elements: float  # how many of the weight's elements each sampled one stands for
    size: float  # of the change, in a unit that is the same in every step


class LostUpdates(TrainingRule):
    name = "lost-updates"
    explains = ("never-learns",)
    manual = Manual(
        summary="Updates are too small for the weights' dtype, and round away.",
        explanation="A bfloat16 weight of 1.0 cannot move by less than 0.002, so a smaller update leaves it as it was. "
        "The rule compares a sample of each 16-bit weight before and after its update. It reports when most of the "
        "model's elements, or nearly all of one weight's, keep their bits in every step. Master weights, stochastic "
        "rounding and compensated sums lose nothing. While the rate is still warming up, it is only a note.",
        wrong="""
            model = model.to(torch.bfloat16)
            forward = lambda x: model(x.bfloat16())
        """,
        right="""
            forward = torch.autocast("cpu", torch.bfloat16)(model)
        """,
        before=examples.DATA + examples.MODEL,
        after="optimizer = torch.optim.AdamW(model.parameters(), lr=2e-5)"
        + examples.LOOP.replace("model(x)", "forward(x).float()"),
    )

    def __init__(self) -> None:
        super().__init__()
        self._outcomes: defaultdict[str, dict[int | None, _Outcome]] = defaultdict(dict)  # by weight and step
        self._places: dict[str, list[Place]] = {}
        self._known: dict[str, WeightFacts | None] = {}  # the last run may end after the program has dropped its model
        self._dtypes: dict[str, str] = {}

    def step_finished(self, step: Step) -> None:
        for update in step.updates:
            if update.weight.dtype not in _NARROW_DTYPES or step.run.step in self._outcomes.get(update.name, ()):
                continue
            facts = self._known[update.name] = self.facts.about(update.weight) or self._known.get(update.name)
            rate = facts.optimizer.rate if facts and facts.optimizer else None
            if outcome := _outcome_of(step, update, 1.0 if rate is None else rate):
                self._outcomes[update.name][step.run.step] = outcome
                if update.name not in self._places:
                    cast = places_at(facts.cast_at if facts else None, f"the weights become {update.weight.dtype}")
                    self._places[update.name] = [*cast, Place.of(update.execution, "the update rounds away")]
                    self._dtypes[update.name] = update.weight.dtype

    def needs_more_steps(self) -> bool:
        names, _ = self._losing()
        return bool(names) and len(self._outcomes[names[0]]) < _STEPS_TO_WAIT

    def job_finished(self) -> None:
        names, share = self._losing()
        if not names:
            return
        outcomes, dtype = list(self._outcomes[names[0]].values()), self._dtypes[names[0]]
        sizes = [outcome.size for outcome in outcomes]
        is_warming_up = sizes[-1] > _WARMING_UP * sizes[(len(sizes) - 1) // 2] and sizes[-1] >= 0.9 * max(sizes)
        (self.note if is_warming_up else self.report)(
            f"{subject(names, 'is', 'are')} stored in {dtype}, in which most updates round away.",
            f"In each of {len(outcomes)} steps, at least {math.floor(share * 100)}% of the sampled elements that had "
            "a change to make kept their bits.",
            "Keep the weights in float32 and cast only for computing, or use master weights or stochastic rounding.",
            self._places[names[0]],
            names,
        )

    def _losing(self) -> tuple[list[str], float]:
        """The weights that lose their updates, and the share of their elements that did in the best step."""
        followed = [name for name, outcomes in self._outcomes.items() if len(outcomes) >= _FEWEST_STEPS]
        if followed and (share := self._least_share(followed)) >= _MOST_OF_MODEL:
            return [name for name in followed if self._least_share([name]) >= _MOST_OF_MODEL] or followed, share
        stuck = [name for name in followed if self._least_share([name]) >= _NEARLY_ALL]
        return stuck, self._least_share(stuck)

    def _least_share(self, names: list[str]) -> float:
        by_step = defaultdict(list)
        for name in names:
            for number, outcome in self._outcomes[name].items():
                by_step[number].append(outcome)
        shares = [
            sum(one.kept * one.elements for one in outcomes) / sum(one.meant * one.elements for one in outcomes)
            for outcomes in by_step.values()
            if sum(one.meant for one in outcomes) >= _FEWEST_ELEMENTS
        ]
        return min(shares) if len(shares) >= _FEWEST_STEPS else 0.0


def _outcome_of(step: Step, update: Update, rate: float) -> _Outcome | None:
    """None if nothing was meant to move, or if what rounding loses is made up for."""
    casts = step.flow.onward([update.new], through_views)
    rounded = next((tensor for tensor in casts if tensor.dtype == update.weight.dtype), None)
    before = update.old if update.old.dtype == update.weight.dtype else update.weight
    if rounded is None or not rate or _is_compensated(step, update, rounded) or _has_noise(step, update):
        return None
    old, new, change = map(step.samples.floats, (before, rounded, update.change))
    if old is None or new is None or change is None or not np.isfinite(change).all() or not change.any():
        return None
    meant = change != 0
    size = rate if rate != 1 else float(np.median(np.abs(change[meant])))
    return _Outcome(int(meant.sum()), int((old == new)[meant].sum()), math.prod(before.shape) / len(old), size)


def _is_compensated(step: Step, update: Update, rounded: Tensor) -> bool:
    """Whether the program works out what was lost, as Kahan's sum does, to add it to a later update."""
    terms = {update.weight, behind(update.old), update.new}
    for tensor in step.flow.onward([rounded], through_views):
        for reader in step.flow.readers(tensor):
            others = {behind(other) for other in reader.inputs if other is not tensor}
            if reader.node.kind in SUMS and others & terms and _is_added_up(step, reader.outputs[0]):
                return True
    return False


def _is_added_up(step: Step, difference: Tensor) -> bool:
    """A difference that is only reduced to a number is being logged."""
    onward = step.flow.onward([difference], lambda reader, _: reader.node.kind is not OpKind.REDUCE)
    return any(not step.flow.readers(tensor) for tensor in onward)


def _has_noise(step: Step, update: Update) -> bool:
    sources = ancestors(
        [update.change],
        lambda execution: execution.node.phase is not Phase.BACKWARD and not step.feeds_loss & {*execution.outputs},
    )
    draws = (tensor for tensor in sources if tensor not in step.feeds_loss)
    return any(kind_of(tensor) is OpKind.RANDOM or made_by(tensor) is Operation.KEYED_DRAW for tensor in draws)


RULE = LostUpdates
