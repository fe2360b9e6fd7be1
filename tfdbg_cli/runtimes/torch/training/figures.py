"""Takes the health figures of steps that are not watched lightly, and notes what the program calls its tensors."""

import linecache
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import TypeGuard
from weakref import ref

import torch

from tfdbg_cli.runtimes.torch.capture.names import ModuleNames, NamedNatives, is_readable
from tfdbg_cli.runtimes.torch.capture.operands import Operands
from tfdbg_cli.runtimes.torch.deferral.backlog import Backlog
from tfdbg_cli.runtimes.torch.health import HealthMeter, small_norms
from tfdbg_cli.runtimes.torch.internals import unobserved
from tfdbg_cli.runtimes.user_variables import user_variables
from tfdbg_cli.trace.health import StepHealth
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.raw_stack import user_frames
from tfdbg_cli.trace.run import RunKind

_MOST_MEMBERS = 32  # of a variable that is searched for tensors; a larger one is a data set, not a batch
_STORES_A_LOSS = re.compile(r"loss\w*(\s*\+?=(?!=)|\.append\()", re.IGNORECASE)


class StepFigures:
    """Fills in the open run's `health` and `variables`. The tracer calls every method through its `safely`."""

    def __init__(self, operands: Operands, backlog: Backlog, module_names: ModuleNames) -> None:
        self._operands, self._builder, self._backlog = operands, operands.builder, backlog
        self._module_names = module_names
        self._meter = HealthMeter(self._models)
        self._names: tuple[str, ...] = ()
        self._scaler: ref[torch.amp.GradScaler] | None = None
        self._optimizer: ref[torch.optim.Optimizer] | None = None  # the one whose learning rate is shown
        self._looked_for_optimizer = False
        self._begin_step(None)

    def _begin_step(self, step: int | None) -> None:
        self._step = step
        self._health = StepHealth()
        self._loss: float | None = None
        self._norms: dict[int, tuple[str, torch.Tensor, float]] = {}  # by the identity of the weight
        self._consumed: set[int] = set()  # the weights whose gradients an optimizer has taken

    def _end_step(self, next_step: int | None) -> None:
        try:
            if self._norms:
                with unobserved():
                    self._meter.updated()
        finally:
            self._begin_step(next_step)

    def _catch_up(self) -> None:
        """End the last step, if its update was made where no run saw it, as between the calls of a wrapped module."""
        if (step := self._builder.segmenter.position[1]) != self._step:
            self._end_step(step)

    def scaler_seen(self, scaler: torch.amp.GradScaler) -> None:
        self._scaler = ref(scaler)

    def backward_ended(self, roots: Sequence[object], leaves: Iterable[torch.Tensor]) -> None:
        """Measure now, since the program may go on to clip the gradients. A step's losses add up, as they do."""
        if not self._builder.plan.health:
            return
        self._catch_up()
        weights = [entry for entry in self._weights(leaves) if id(entry[1]) not in self._consumed]
        losses = [root for root in roots if _is_scalar(root)]
        with unobserved():
            scaler = self._scaler and self._scaler()
            scale = (scaler.get_scale() if scaler else 1.0) or math.nan
            norms = _norms([weight.grad for _, weight in weights if weight.grad is not None])
            if losses:
                self._loss = (self._loss or 0.0) + sum(loss.item() for loss in losses) / scale
            for (name, weight), norm in zip(weights, norms, strict=True):
                self._norms[id(weight)] = name, weight, norm / scale
            self._measure(skips_overflow=scaler is not None)
        unscaled_loss = losses[:1] if scale == 1 else []
        self._backlog.put_off(partial(self._name_variables, self._variables()), *unscaled_loss)

    def _name_variables(self, variables: dict[str, Tensor], loss: torch.Tensor | None = None) -> None:
        # Inside a trainer the user has no variable for the loss, but will still ask for it by that name.
        differentiated = None if loss is None else self._operands.storages.known(loss)
        self._builder.run.variables = ({"loss": differentiated} if differentiated else {}) | variables

    def _measure(self, skips_overflow: bool) -> None:
        entries = self._norms.values()
        if (names := tuple(name for name, _, _ in entries)) != self._names:
            self._names = names
        if self._optimizer is None and not self._looked_for_optimizer:
            self._looked_for_optimizer = True
            self._optimizer = next(map(ref, self._optimizers_in_variables()), None)
        optimizer = self._optimizer and self._optimizer()
        health = self._builder.run.health = self._meter.measure(
            self._names,
            [weight for _, weight, _ in entries],
            [norm for _, _, norm in entries],
            loss=self._loss,
            optimizers=[optimizer] if optimizer else [],
            always_sample=self._builder.reporting,
            health=self._health,
        )
        health.skipped = skips_overflow and not math.isfinite(health.grad_norm or 0)

    def _optimizers_in_variables(self) -> Iterator[torch.optim.Optimizer]:
        """Those that train this step's weights. Outside a wrapped call, no hook tells of their updates."""
        for variables in user_variables():
            for variable in list(variables.values()):
                is_optimizer = issubclass(type(variable), torch.optim.Optimizer)
                if is_optimizer and any(id(weight) in self._norms for weight in _parameters(variable)):
                    yield variable

    def optimizer_starts(self, optimizer: torch.optim.Optimizer) -> None:
        if not self._consumed:
            self._optimizer = ref(optimizer)
            if health := self._builder.run.health:
                with unobserved():
                    self._meter.read_learning_rate(health, [optimizer])
        self._consumed.update(self._norms.keys() & {id(weight) for weight in _parameters(optimizer)})

    def outputs_seen(self, module: torch.nn.Module, outputs: NamedNatives) -> None:
        """An evaluation's loss is what a loss module returns, or a model's output of that name."""
        for name, native in outputs:
            if name.endswith(".loss") or type(module).__name__.endswith("Loss"):
                self._note_evaluation_loss(native)

    def value_read(self, native: torch.Tensor) -> None:
        """Failing that, it is a scalar that the program reads, if a loss op made it or a variable calls it a loss."""
        if self._builder.run.health or not self._wants_evaluation_loss() or not _is_scalar(native):
            return
        if _is_called_a_loss(native) or self._is_made_by_loss(native):
            self._note_evaluation_loss(native)

    def _is_made_by_loss(self, native: torch.Tensor) -> bool:
        known = self._operands.storages.known(native)
        return known is not None and known.producer is not None and "loss" in known.producer.node.op

    def _note_evaluation_loss(self, native: torch.Tensor) -> None:
        if self._wants_evaluation_loss() and _is_scalar(native):
            with unobserved():
                self._builder.run.health = StepHealth(loss=native.item())

    def _wants_evaluation_loss(self) -> bool:
        return self._builder.plan.health and self._builder.segmenter.position[0] is RunKind.EVALUATION

    def end_run(self, awaits_backward: bool) -> None:
        """Call before the segmenter hears that the run is over. `awaits_backward` is for a wrapped call's."""
        run, segmenter = self._builder.run, self._builder.segmenter
        # By now a variable may hold the next step's batch, so what it held at the backward pass comes first.
        run.variables = self._variables() | run.variables
        if segmenter.is_past_update:
            if run.health is None and (optimizer := self._optimizer and self._optimizer()):
                run.health = StepHealth()  # a step with no backward pass has only a learning rate
                with unobserved():
                    self._meter.read_learning_rate(run.health, [optimizer])
            self._end_step(None)
        elif awaits_backward and segmenter.position[0] is RunKind.TRAINING:
            self._catch_up()
            run.health = self._health  # the backward pass fills it in

    def replay_ended(self, pairs: Iterable[tuple[torch.Tensor, torch.Tensor]]) -> None:
        """The user's variables hold the real step's tensors, so each is made to name its twin in the replay."""
        twins, variables = {id(real): again for real, again in pairs}, self._builder.run.variables
        for name, native in _tensor_variables():
            twin = twins.get(id(native))
            if is_readable(twin) and (tensor := self._operands.storages.known(twin)):
                variables.setdefault(name, tensor)

    def _variables(self) -> dict[str, Tensor]:
        """Only a run that somebody may look at is worth the search."""
        found: dict[str, Tensor] = {}
        if self._builder.reporting or not math.isfinite(sum(norm for _, _, norm in self._norms.values())):
            for name, native in _tensor_variables():
                if name not in found and (tensor := self._operands.storages.known(native)):
                    found[name] = tensor
        return found

    def _models(self) -> list[torch.nn.Module]:
        return [module for root in self._module_names.roots.values() if (module := root.module()) is not None]

    def _weights(self, leaves: Iterable[torch.Tensor]) -> list[tuple[str, torch.Tensor]]:
        """The weights that have a gradient, by name. A run that is not traced shows no `leaves`."""
        reached = {id(leaf): leaf for leaf in leaves}
        roots = list(self._module_names.roots.values())
        weights = {
            id(weight): (name, weight)
            for root in reversed(roots)
            for name, weight in self._module_names.scan_weights(root)
            if weight.requires_grad and weight.is_leaf and (id(weight) in reached or not reached)
        }
        # Beside a model, a plain tensor that gets a gradient is an input, not a weight.
        others = [leaf for key, leaf in reached.items() if key not in weights]
        for count, leaf in enumerate(leaf for leaf in others if not roots or isinstance(leaf, torch.nn.Parameter)):
            name = self._operands.name_of(leaf)
            weights[id(leaf)] = name if all(name != taken for taken, _ in weights.values()) else f"{name}_{count}", leaf
        return [(name, weight) for name, weight in weights.values() if is_readable(weight.grad)]


def _is_scalar(native: object) -> TypeGuard[torch.Tensor]:
    return is_readable(native) and native.numel() == 1 and native.is_floating_point()


def _is_called_a_loss(native: torch.Tensor) -> bool:
    """By the variable that holds it, or by the one that its number is going into, as in `val_loss += error.item()`."""
    frame = next(iter(user_frames()), None)
    if frame and _STORES_A_LOSS.search(linecache.getline(frame.f_code.co_filename, frame.f_lineno)):
        return True
    return any("loss" in name and held is native for name, held in _tensor_variables())


def _parameters(optimizer: torch.optim.Optimizer) -> Iterator[torch.Tensor]:
    return (weight for group in optimizer.param_groups for weight in group["params"])


def _norm(gradient: torch.Tensor) -> torch.Tensor:
    if gradient.layout is not torch.strided:
        gradient = (gradient.coalesce() if gradient.is_sparse else gradient).values()
    # A half-precision sum of squares would overflow, or lose most of its digits.
    norm: torch.Tensor = torch.linalg.vector_norm(gradient, dtype=torch.float32 if gradient.itemsize < 4 else None)
    return norm


def _norms(gradients: list[torch.Tensor]) -> list[float]:
    """Read with one wait, even from several devices."""
    if (small := small_norms(gradients)) is not None:
        return small
    norms = list(map(_norm, gradients))
    device = norms[0].device
    return torch.stack([norm if norm.device == device else norm.to(device) for norm in norms]).tolist()


def _tensor_variables() -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in the user's variables, innermost first. One in a dict or a model's output is `name.key`."""
    for variables in user_variables():
        for name, variable in list(variables.items()):
            # `isinstance` would run the code of a lazy module or a proxy.
            is_small_dict = issubclass(type(variable), dict) and dict.__len__(variable) <= _MOST_MEMBERS
            members: Mapping[object, object] = dict(dict.items(variable)) if is_small_dict else {}
            if is_readable(variable):
                yield name, variable
            for key, member in members.items():
                if isinstance(key, str) and is_readable(member):
                    yield f"{name}.{key}", member
