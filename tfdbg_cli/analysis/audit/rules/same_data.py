"""Data-parallel ranks get equal batches."""

from collections.abc import Mapping
from typing import Any

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import behind, is_selection, kind_of
from tfdbg_cli.analysis.audit.rule import Manual
from tfdbg_cli.analysis.audit.training import examples
from tfdbg_cli.analysis.audit.training.modes import ModeWatcher
from tfdbg_cli.analysis.audit.training.ranks import RanksRule, are_equal, digest
from tfdbg_cli.analysis.audit.training.rule import places_at
from tfdbg_cli.analysis.audit.training.step import Step
from tfdbg_cli.trace.model import Execution, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run

_FEWEST_STEPS = 3


class SameData(RanksRule):
    name = "same-data"
    manual = Manual(
        summary="Data-parallel ranks train on equal batches.",
        explanation="The average of equal gradients is one rank's gradient, so the other ranks add nothing. The rule "
        "compares what the model's first layers read on each rank, in every step, in a job that averages its "
        "gradients. Tensor-parallel ranks must have equal batches, and are left alone. A benchmark that repeats one "
        "batch, or draws each at random, gets only a note. In JAX it compares the devices of a pmap or a shard_map. "
        "The replicas of a TensorFlow strategy are not compared.",
        wrong="loader = DataLoader(data, 8)",
        right="loader = DataLoader(data, 8, sampler=DistributedSampler(data))",
        before=examples.DATA
        + "from torch.utils.data import DataLoader, DistributedSampler, TensorDataset\n"
        + "data = TensorDataset(inputs, labels)\n"
        + examples.RANKS
        + examples.MODEL
        + examples.REPLICAS
        + examples.OPTIMIZER,
        after=examples.LOOP.replace("batches", "loader") + examples.END_RANKS,
        ranks=2,
    )

    def __init__(self) -> None:
        super().__init__()
        self._watcher = ModeWatcher()
        self._batches: dict[str, str] = {}  # the digest of each step's
        self._drawn_steps = 0
        self._source: list[Place] = []

    def op_finished(self, run: Run, execution: Execution) -> None:
        if run.rank is not None:
            self._watcher.op_finished(execution)

    def step_finished(self, step: Step) -> None:
        super().step_finished(step)
        self._watcher = ModeWatcher()

    def rank_stepped(self, step: Step) -> None:
        entries = [entry for entry in self._watcher.entries.values() if entry.tensor in step.feeds_loss]
        if not entries:
            return
        key = str(step.run.step)
        self._batches[key] = self._batches.get(key, "") + digest(entry.sample for entry in entries)
        self._drawn_steps += any(kind_of(behind(entry.tensor, is_selection)) is OpKind.RANDOM for entry in entries)
        if len(self._batches) > 1 and not self._source:  # the first run also holds the making of the data set
            self._source = _source_of(entries[0].tensor)

    def job_finished(self) -> None:
        steps = [step for step in self.on_devices if step.batch and step.shares_gradients]
        copies = [samples for step in steps for samples in (*step.batch, *step.weights.values())]
        if len(steps) >= _FEWEST_STEPS and all(map(are_equal, copies)):  # weights that differ are shards
            is_synthetic = len({digest(samples[0] for samples in step.batch) for step in steps}) == 1
            (self.note if is_synthetic else self.report)(
                "All the devices train on the same batches, so all but one add nothing.",
                f"The batch was equal on all {steps[0].devices} devices in each of {len(steps)} steps, and the devices "
                "averaged their gradients.",
                "Split the batch over the devices, and replicate only the weights.",
                places_at(steps[0].stack, "the step is called"),
            )

    def for_other_ranks(self) -> Any:
        return {"batches": self._batches, **self.layout()} if self._batches else None

    def compare_ranks(self, shared: Mapping[int, Any]) -> None:
        ranks = list(shared.values())
        if any(rank["splits_model"] or not rank["shares_gradients"] for rank in ranks):
            return
        steps = [step for step in self._batches if all(step in rank["batches"] for rank in ranks)]
        if len(steps) < _FEWEST_STEPS or any(len({rank["batches"][step] for rank in ranks}) > 1 for step in steps):
            return
        is_synthetic = len(set(self._batches.values())) == 1 or self._drawn_steps >= len(steps)
        (self.note if is_synthetic else self.report)(
            "All the ranks train on the same batches, so all but one add nothing.",
            f"The model's input was equal on all {len(ranks)} ranks in each of {len(steps)} steps, and the ranks "
            "averaged their gradients.",
            "Give each rank its own share of the data, as a DistributedSampler does.",
            [*self._source, *self.call],
        )


def _source_of(batch: Tensor) -> list[Place]:
    """The op that put the batch together, or picked it from the data set."""
    maker = behind(batch).producer
    return [Place.of(maker, "the batch is made")] if maker else []


RULE = SameData
