"""After a load, a weight still holds its initial values when inference reads it."""

from dataclasses import dataclass

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.rule import TrainingRule, places_at, subject
from tfdbg_cli.analysis.audit.training.samples import Fingerprint, fingerprint
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.facts import ArrayInitialised, ArraysLoaded, Event, WeightFacts
from tfdbg_cli.trace.model import Execution, Role, Tensor
from tfdbg_cli.trace.run import Run, RunKind
from tfdbg_cli.trace.source import Stack


@dataclass(frozen=True)
class _Unloaded:
    """A weight that was read with its initial values."""

    fingerprint: Fingerprint
    use: list[Place]
    missed_by: Stack | None  # a load into its model, if the adapter saw one
    is_proved: bool


class WeightsNotLoaded(TrainingRule):
    name = "weights-not-loaded"
    manual = Manual(
        summary="After a load, inference reads a weight that still holds its initial values.",
        explanation="A load that forgives missing keys also hides that the keys do not match, and the model then "
        "answers with random weights. The rule reports a weight that a load into its model missed, and a layer that is "
        "still initial while a loaded array of its shape goes unused. A new head that is then trained, new adapters "
        "and tied weights are correct.",
        wrong="""
            saved = {"net." + key: value for key, value in state.items()}
            model.load_state_dict(saved, strict=False)
        """,
        right="""
            model.load_state_dict(state)
        """,
        before=examples.DATA + examples.MODEL + "state = model.state_dict()\n" + examples.MODEL,
        after="model.eval()\nwith torch.no_grad():\n    print(model(inputs).argmax(1))",
    )

    def __init__(self) -> None:
        super().__init__()
        self._unloaded: dict[str, _Unloaded] = {}
        self._unused: dict[Fingerprint, Stack] = {}  # the loaded matrices that no op has read
        self._read: set[Fingerprint] = set()
        self._initial: set[int] = set()  # the hashes of the arrays that were made from random numbers
        self._trained: set[Fingerprint] = set()
        self._trained_since_load: set[str] = set()
        self._when_read: dict[Tensor, WeightFacts | None] = {}  # for the open run
        self._ops = self._first_op_after_load = 0  # in the open run, which may have begun before the load

    def event_happened(self, event: Event) -> None:
        if isinstance(event, ArraysLoaded):
            self._unused |= {fingerprint(*array): event.stack for array in event.arrays if len(array[0]) > 1}
            self._read, self._first_op_after_load = set(), self._ops
        elif isinstance(event, ArrayInitialised):
            self._initial.add(fingerprint((), event.sample)[1])

    def op_finished(self, run: Run, execution: Execution) -> None:
        self._ops = execution.position + 1
        for tensor in execution.inputs:  # the program may drop its model before the run ends
            if tensor.role is Role.WEIGHT and tensor not in self._when_read:
                self._when_read[tensor] = self.facts.about(tensor)

    def step_finished(self, step: Step) -> None:
        first_op, self._first_op_after_load, self._ops = self._first_op_after_load, 0, 0
        when_read, self._when_read = self._when_read, {}
        shapes = {shape for shape, _ in self._unused}
        for tensor in step.stored:
            key = step.samples.fingerprint(tensor)
            if key is None or all(reader.position < first_op for reader in step.flow.readers(tensor)):
                continue
            facts = when_read.get(tensor)
            if self._unused and (facts or step.is_kernel(tensor)):
                self._read.add(key)
            is_training = step.run.kind is RunKind.TRAINING and bool(step.backward)
            if is_training and (facts is None or facts.trainable):
                if tensor in step.weight_set:
                    self._trained.add(key)
                    if facts and facts.missed_by:
                        self._trained_since_load.add(tensor.name)
            elif tensor.name in self._trained_since_load:
                continue
            elif facts and facts.is_initial and facts.missed_by:
                self._add_weight(step, tensor, key, facts.missed_by, not facts.is_left_out_on_purpose)
            elif tensor.shape in shapes and (facts.is_initial if facts else key[1] in self._initial):
                if step.is_kernel(tensor) and not is_training:
                    self._add_weight(step, tensor, key, None, True)
            elif tensor.name in self._unloaded and self._unloaded[tensor.name].fingerprint[0] == tensor.shape:
                del self._unloaded[tensor.name]  # it has been given other values since

    def _add_weight(
        self, step: Step, weight: Tensor, key: Fingerprint, missed_by: Stack | None, is_proved: bool
    ) -> None:
        if weight.name not in self._unloaded:
            uses = [Place.of(reader, f"{weight.name} is used") for reader, _ in step.layers_of(weight)]
            if uses:
                self._unloaded[weight.name] = _Unloaded(key, uses[:1], missed_by, is_proved)

    def job_finished(self) -> None:
        unused = {key[0]: stack for key, stack in self._unused.items() if key not in self._read}
        loaded_shapes = {key[0] for key in self._unused if key in self._read}
        loads: dict[int, tuple[Stack, list[str]]] = {}
        for name, weight in self._unloaded.items():
            shape = weight.fingerprint[0]
            # A file may hold more than the model needs, such as an optimizer's state, in the same shapes.
            load = weight.missed_by or (None if shape in loaded_shapes else unused.get(shape))
            if load and weight.fingerprint not in self._trained and weight.fingerprint not in self._unused:
                loads.setdefault(id(load), (load, []))[1].append(name)
        for load, names in loads.values():
            first = self._unloaded[names[0]]
            # A program that was stopped may have been about to train them.
            is_proved = first.is_proved and (bool(self._trained) or not self.cut_short or len(names) > 2)
            why = "The load left it as it was" if first.missed_by else "The file has an array of its shape, never used"
            (self.report if is_proved else self.note)(
                f"{subject(names, 'was', 'were')} not loaded, so the model runs on initial values.",
                f"{names[0]} still had its initial values when it was read, and is never trained. {why}.",
                "Make the saved keys match the model's, and load strictly, so that a missing key is an error.",
                [*places_at(load, "the weights are loaded"), *first.use],
                names,
            )


RULE = WeightsNotLoaded
