"""The prediction for one sample depends on the other samples of its batch, by mistake."""

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.probes.rule import Outcome, ProbingRule
from tfdbg_cli.analysis.audit.probes.samples import Mistake
from tfdbg_cli.analysis.audit.rule import Manual

# For each mistake: the fault, what happens at its line, and the fix.
_WORDS = {
    Mistake.RESHAPE: (
        "A reshape stands where a transpose is needed, so each row is made of pieces of other samples.",
        "the reshape breaks the samples up",
        "Move the axes with a transpose or a permute. A reshape keeps the elements in their old order.",
    ),
    Mistake.SOFTMAX: (
        "A softmax runs along the batch, so each sample's prediction depends on the other samples.",
        "the softmax runs along the batch",
        "Take the softmax along the axis of the classes or the positions, which is usually the last.",
    ),
    Mistake.SEQUENCE: (
        "A sequence layer runs along the batch, so it relates different samples and not one sample's positions.",
        "the layer takes the batch for the sequence",
        "Give the layer the layout that it expects: set batch_first=True, or swap the batch and time axes.",
    ),
}


class SamplesMix(ProbingRule):
    name = "samples-mix"
    manual = Manual(
        summary="One sample's prediction depends on the other samples of its batch.",
        explanation="""
            The model then learns from scrambled samples, and its answers change with the batch. The rule replays the
            step with some rows changed, and names the first op at which another row moves. It reports a reshape in
            place of a transpose, a softmax along the batch, and attention or a recurrence along the batch. Batch
            norm, contrastive losses, mixup, graphs and experts mix rows on purpose, and are left alone.
        """,
        before="""
            import torch
            import torch.nn.functional as F
            from torch import nn

            project, rnn, head = nn.Linear(3, 8), nn.GRU(8, 8), nn.Linear(8, 2)
            optimizer = torch.optim.SGD(nn.ModuleList([project, rnn, head]).parameters(), lr=0.1)
            batch, steps = 4, 6
            for signals, labels in zip(torch.randn(3, batch, steps, 3), torch.randint(2, (3, batch))):
                x = project(signals)
        """,
        wrong="outputs, _ = rnn(x.view(steps, batch, -1))",
        right="outputs, _ = rnn(x.transpose(0, 1))",
        after="""
            #
                loss = F.cross_entropy(head(outputs[-1]), labels)
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
        indent=4,
    )

    def judge(self, outcome: Outcome) -> None:
        mixing = outcome.mixing
        if mixing is None:
            if outcome.pooling:
                self.note(
                    "A statistic is taken across the batch, so each sample's prediction depends on the others.",
                    f"{outcome.pooling.node.name} pools the rows, and no running average of it is kept.",
                    "If this is not meant as batch norm, reduce along the axis of the features.",
                    [Place.of(outcome.pooling, "the rows are pooled")],
                )
            return
        message, label, fix = _WORDS[mixing.mistake]
        culprit, first = mixing.culprit, mixing.first
        evidence = f"A replay changed some of the input's {mixing.rows} rows, and the predictions for the others moved."
        places = [Place.of(culprit, label)]
        if mixing.mistake is Mistake.RESHAPE:
            evidence += (
                f" The first op at which another row moved is {culprit.node.name}, which turns "
                f"{culprit.inputs[0].shape} into {culprit.outputs[0].shape}."
            )
        else:
            evidence += f" The first op at which another row moved is {culprit.node.name}."
        if first and Place.of(first).line != places[0].line:
            places.append(Place.of(first, "two samples first meet"))
        self.report(message, evidence, fix, places)


RULE = SamplesMix
