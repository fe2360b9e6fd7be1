"""Dropout runs, or batch statistics change, in an evaluation; or training goes on in eval mode after one."""

from collections import Counter
from dataclasses import dataclass, field

from tfdbg_cli.analysis.audit.findings import Place, layer_of
from tfdbg_cli.analysis.audit.flow.graph import ancestors, behind, is_selection, size_of
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.modes import ModeWatcher, TrainingOp, is_layer
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at
from tfdbg_cli.analysis.audit.training.samples import Fingerprint
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.facts import ArraysLoaded, Event, ModelCalled
from tfdbg_cli.trace.model import Execution, Phase, Tensor
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.source import Stack, is_user_file

_FEWEST_STEPS_IN_EVAL_MODE = 2
_Route = tuple[tuple[str, int], ...]  # the user's lines that lead to an op, outermost first


@dataclass
class _Pass:
    """The calls, by one route, of a model that acts as in training with no backward pass."""

    execution_place: Place
    call: ModelCalled | None
    frames: Stack | None
    steps_before_first: int
    steps_before_last: int = 0
    has_dropout: bool = False
    has_statistics: bool = False
    is_under_trainer: bool = False  # which sets the mode itself
    is_scored: bool = False
    repeats_input: bool = False
    was_asked_for: bool = False  # the program set training mode just before
    awaited_backward: bool = True  # every such run was expected to train
    inputs: set[Fingerprint] = field(default_factory=set)
    inputs_since_step: Counter[Fingerprint] = field(default_factory=Counter)


@dataclass
class _Model:
    has_modes: bool = False
    trained_in_training_mode: bool = False
    evaluated_since: Stack | None = None  # the switch to eval mode, once an evaluation has followed it
    steps_in_eval_mode: int = 0
    stuck: list[Place] = field(default_factory=list)
    is_initial: bool = False


class WrongMode(TrainingRule):
    name = "wrong-mode"
    manual = Manual(
        summary="An evaluation runs in training mode, or training goes on in eval mode after one.",
        explanation="Dropout makes an evaluation noisy and too low, and a batch norm in training mode learns from the "
        "test data. The rule knows dropout by its random mask and a batch norm by its running statistics, also when "
        "they are written by hand. Monte Carlo dropout, which repeats an input, is correct, and so are frozen norms "
        "and recomputation. A pass that may be a rollout, or that logs the training loss, gets at most a note. JAX "
        "and Keras pass the mode with each call, so only a PyTorch model can be left in eval mode.",
        wrong="""
            with torch.no_grad():
                accuracy = (model(x).argmax(1) == y).float().mean()
        """,
        right="""
            model.eval()
            with torch.no_grad():
                accuracy = (model(x).argmax(1) == y).float().mean()
        """,
        before=examples.DATA
        + examples.MODEL.replace("nn.ReLU()", "nn.Dropout()")
        + examples.OPTIMIZER
        + examples.LOOP
        + "x, y = inputs[64:], labels[64:]",
    )

    def __init__(self) -> None:
        super().__init__()
        self._watcher = ModeWatcher()
        self._calls: list[ModelCalled] = []  # those of the open run
        self._passes: dict[_Route, _Pass] = {}
        self._models: dict[str, _Model] = {}
        self._training_routes: set[_Route] = set()
        self._training_inputs: set[Fingerprint] = set()
        self._modes_of_training: list[Stack | None] = []  # where the last step's models had their modes set
        self._steps = 0
        self._has_loaded = False

    def event_happened(self, event: Event) -> None:
        if isinstance(event, ModelCalled):
            self._calls.append(event)
        self._has_loaded |= isinstance(event, ArraysLoaded)

    def op_finished(self, run: Run, execution: Execution) -> None:
        self._watcher.op_finished(execution)

    def step_finished(self, step: Step) -> None:
        watcher, calls, self._watcher, self._calls = self._watcher, self._calls, ModeWatcher(), []
        ops = list(watcher.training_ops(step))
        if step.backward:
            self._steps += 1
            self._modes_of_training = [call.mode_set_at for call in calls]
            entries = watcher.entries.values()
            self._training_inputs.update(entry.fingerprint for entry in entries if entry.tensor in step.feeds_loss)
            for known in self._passes.values():
                known.inputs_since_step.clear()
        routes: dict[_Route, list[TrainingOp]] = {}
        for op in ops:
            routes.setdefault(_route_of(op.execution), []).append(op)
        for route, of_route in routes.items():
            untrained = [op for op in of_route if op.activation not in step.feeds_loss]
            if len(untrained) < len(of_route):
                self._training_routes.add(route)
            elif not any(op.activation in step.flow.training for op in of_route):
                self._add_pass(step, watcher, route, untrained, calls)
        self._follow_models(step, calls, ops)

    def _add_pass(
        self, step: Step, watcher: ModeWatcher, route: _Route, ops: list[TrainingOp], calls: list[ModelCalled]
    ) -> None:
        first = ops[0].execution
        call = next((call for call in reversed(calls) if call.first_op <= first.position), None)
        known = self._passes.setdefault(route, _Pass(Place.of(first), call, first.node.stack, self._steps))
        known.steps_before_last, known.is_under_trainer = self._steps, layer_of(first) is not None
        known.has_dropout |= any(op.is_dropout for op in ops)
        known.has_statistics |= not all(op.is_dropout for op in ops)
        known.is_scored = known.is_scored or watcher.is_scored(step, ops[-1].activation)
        known.awaited_backward &= step.run.kind is RunKind.TRAINING
        if call and call.mode_set_at is not None:
            known.was_asked_for = all(call.mode_set_at is not mode for mode in self._modes_of_training)
        sources = _sources_of(ops)
        entries = [entry for entry in watcher.entries.values() if entry.tensor in sources]
        known.inputs.update(entry.fingerprint for entry in entries)
        # Position ids are the same in every batch, so it is the inputs together that must repeat.
        together = ((), hash(frozenset(entry.fingerprint for entry in entries)))
        known.inputs_since_step[together] += 1
        repeats_in_run = len({entry.fingerprint for entry in entries}) <= len(entries) / 2 or _runs_twice(step, ops)
        known.repeats_input |= (
            known.inputs_since_step[together] > 1 or repeats_in_run or all(entry.repeats_rows for entry in entries)
        )

    def _follow_models(self, step: Step, calls: list[ModelCalled], ops: list[TrainingOp]) -> None:
        ends = [*(call.first_op for call in calls[1:]), len(step.run.executions)]
        trained = {update.weight for update in step.updates}
        stuck: dict[str, list[Place]] = {}
        for call, end in zip(calls, ends, strict=False):
            model = self._models.setdefault(call.model, _Model())
            executions = step.run.executions[call.first_op : end]
            layers = [one for one in executions if is_layer(one) and not step.feeds_loss.isdisjoint(one.outputs)]
            has_training_ops = any(call.first_op <= op.execution.position < end for op in ops)
            model.has_modes |= call.has_modes or has_training_ops
            if not layers:
                model.evaluated_since = None if call.in_training_mode else call.mode_set_at
            elif call.in_training_mode or has_training_ops:
                model.trained_in_training_mode = True
            elif model.evaluated_since is not None and model.evaluated_since is call.mode_set_at:
                weights = {behind(tensor) for layer in layers for tensor in layer.inputs} & trained
                if weights and model.has_modes:
                    stuck[call.model] = [
                        *places_at(call.mode_set_at, "eval mode is set"),
                        *places_at(call.stack, "training goes on"),
                    ]
        for name, places in stuck.items():
            self._models[name].steps_in_eval_mode += 1
            self._models[name].stuck = self._models[name].stuck or places

    def job_finished(self) -> None:
        for name, model in self._models.items():
            if model.steps_in_eval_mode >= _FEWEST_STEPS_IN_EVAL_MODE:
                (self.report if model.trained_in_training_mode else self.note)(
                    "Training goes on in eval mode after an evaluation, with dropout off and batch statistics fixed.",
                    f"{name} was put in eval mode, evaluated, and then updated in that mode in "
                    f"{model.steps_in_eval_mode} steps.",
                    "Switch back to training mode after each evaluation.",
                    model.stuck,
                )
        # One finding covers all the layers of a model, and is placed by the first of them.
        repeated = {
            self._place_of_call(route, known).line for route, known in self._passes.items() if known.repeats_input
        }
        for route, known in self._passes.items():
            call = self._place_of_call(route, known)
            is_skipped_step = known.awaited_backward and route in self._training_routes
            if not (call.line in repeated or is_skipped_step):
                self._judge(known, call)

    def _judge(self, known: _Pass, call: Place) -> None:
        is_trained_on = len(known.inputs & self._training_inputs) > len(known.inputs) / 2
        is_last = known.steps_before_last == self._steps and not self.cut_short
        # A rollout comes before the first step, and a pass that resets a norm's statistics asks for training mode.
        is_final_inference = is_last and known.has_dropout and not (known.was_asked_for or known.has_statistics)
        is_final_inference &= bool(known.steps_before_first or not self._steps)
        if not (known.is_scored or (is_last and not self.findings)):
            return
        has_real_weights = bool(self._steps) or self._has_loaded
        is_in_eval_mode = known.call is not None and not known.call.in_training_mode
        is_repeated = known.steps_before_first != known.steps_before_last
        # A loss that is logged for each training batch is meant to be the training loss.
        logs_training_loss = is_trained_on and is_repeated and not is_in_eval_mode
        is_proved = has_real_weights and (known.is_scored or is_final_inference) and not logs_training_loss
        what = "Dropout is active" if known.has_dropout else "A batch norm updates its statistics"
        op = Place(known.execution_place.where, what[0].lower() + what[1:], known.execution_place.callers)
        ignores_mode = known.is_under_trainer or is_in_eval_mode
        (self.report if is_proved else self.note)(
            f"{what} in an evaluation.",
            f"{what} in a pass that no gradient goes through"
            + (
                ", and whose output is scored against targets."
                if known.is_scored
                else ", and that no training follows."
            ),
            "Make the layer follow the model's mode."
            if ignores_mode
            else "Switch the model to eval mode for the evaluation, and back afterwards.",
            [op, call] if ignores_mode else [call, *([op] if op.line != call.line else [])],
        )

    def _place_of_call(self, route: _Route, known: _Pass) -> Place:
        """Where the evaluation calls the model: its innermost line that training does not run too."""
        label = "the model is called"
        if known.call:
            return Place.at(known.call.stack.frames(), label)
        frames = [frame for frame in known.frames.frames() if is_user_file(frame.file)] if known.frames else []
        shared = {line for training in self._training_routes for line in training}
        own = [position for position, line in enumerate(route) if line not in shared]
        return Place.at(frames[: own[-1] + 1] if own else frames, label)


def _route_of(execution: Execution) -> _Route:
    return tuple((frame.file, frame.line) for frame in execution.node.frames() if is_user_file(frame.file))


def _sources_of(ops: list[TrainingOp]) -> set[Tensor]:
    """What the pass computed them from. It stops at the backward pass, behind which lie the training batches."""

    def passes(execution: Execution) -> bool:
        return execution.node.phase is not Phase.BACKWARD

    return ancestors((op.activation for op in ops), passes)


def _runs_twice(step: Step, ops: list[TrainingOp]) -> bool:
    """Whether one tensor meets several masks, or one input goes through the same first layer more than once."""
    if any(op.shares_input for op in ops):
        return True
    sources = _sources_of(ops)
    layers = {tensor.producer for tensor in sources if tensor.producer and is_layer(tensor.producer)}
    calls = Counter(
        tuple(behind(tensor, is_selection if slot else _is_no_slice) for slot, tensor in enumerate(layer.inputs))
        for layer in layers
        if all(len(tensor.shape) == len(behind(tensor, is_selection).shape) for tensor in layer.inputs[1:])
    )
    return any(count > 1 for count in calls.values())


def _is_no_slice(execution: Execution) -> bool:
    return is_selection(execution) and size_of(execution.outputs[0]) == size_of(execution.inputs[0])


RULE = WrongMode
