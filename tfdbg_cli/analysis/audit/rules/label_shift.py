"""A causal model is trained to predict some other token than the next one."""

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.flow.graph import size_of
from tfdbg_cli.analysis.audit.probes.rule import Outcome, ProbingRule
from tfdbg_cli.analysis.audit.probes.tokens import Reading
from tfdbg_cli.analysis.audit.rule import Manual

# For each shift that is a mistake: the fault, what each target is, and the fix.
_MISTAKES = {
    0: (
        "The targets are the input tokens with no shift, so the model learns to copy its input.",
        "the token at its own position",
        "Shift the targets by one: compare the logits of [:, :-1] with the tokens of [:, 1:].",
    ),
    2: (
        "The targets are shifted twice, so the model learns to predict the token after the next one.",
        "the token two positions on",
        "Shift only once. If the model or its loss shifts the labels itself, pass it the unshifted tokens.",
    ),
    -1: (
        "The targets are shifted the wrong way, so the model learns to repeat the token that it has just read.",
        "the token one position back",
        "Give the model the tokens of [:, :-1], and take the targets from [:, 1:].",
    ),
}


class LabelShift(ProbingRule):
    name = "label-shift"
    manual = Manual(
        summary="A causal model's targets are not its next tokens.",
        explanation="""
            With no shift the loss soon falls to zero, and the model has only learnt to copy. With two, as when a
            script shifts labels that the model shifts again, it learns to skip a token. The rule lines the loss's
            targets up with the input tokens, and replays the step with a token changed to see that the model is
            causal. Masked models are not, and a head that looks further ahead is fine beside one for the next token.
            Targets that are cut two ahead at once, or delayed by padding, get a note. A causal model that is meant to
            copy cannot be told from one that lacks its shift, and needs an ignore comment.
        """,
        before="""
            import torch
            import torch.nn.functional as F
            from torch import nn

            embed, rnn, head = nn.Embedding(30, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 30)
            layers = nn.ModuleList([embed, rnn, head])
            optimizer = torch.optim.SGD(layers.parameters(), lr=0.1)

            def model(tokens):
                return head(rnn(embed(tokens))[0])

            for tokens in torch.randint(30, (3, 4, 10)):
        """,
        wrong="""
            logits = model(tokens)
            loss = F.cross_entropy(logits.flatten(0, 1), tokens.flatten())
        """,
        right="""
            logits = model(tokens[:, :-1])
            loss = F.cross_entropy(logits.flatten(0, 1), tokens[:, 1:].flatten())
        """,
        after="""
            #
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
        indent=4,
    )

    def judge(self, outcome: Outcome) -> None:
        if unshifted := outcome.unshifted:
            self.report(
                _MISTAKES[0][0],
                f"Each of the {unshifted.matches:,} targets that were compared is the token that was just read.",
                "At each position, compare the prediction with the next token, not with the one that was fed.",
                [Place.of(unshifted.loss, "the loss reads the targets")],
            )
        shifts = {reading.shift for reading in outcome.readings}
        if outcome.has_unread_loss or 1 in shifts or len(shifts) > 1:  # each head has its own distance
            return
        for reading in outcome.readings:
            if reading.shift in _MISTAKES and not reading.reads_future:
                self._report(reading)

    def _report(self, reading: Reading) -> None:
        message, target, fix = _MISTAKES[reading.shift]
        alignment = reading.alignment
        evidence = f"Each of the {alignment.matches.sum():,} targets that were compared is {target}. "
        found = [Place.of(execution, "the targets are cut out") for execution in reading.slicing]
        loss = Place.of(alignment.comparison.execution, "the loss reads the targets")
        places = list({place.line: place for place in (*found, loss)}.values())
        if reading.reads_past:
            evidence += f"The model is causal: a change to token {reading.position} moved no earlier prediction."
            (self.note if _may_be_meant(reading) else self.report)(message, evidence, fix, places)
        elif len(alignment.tokens) > 1:  # one row of classes may be the conditions of a generative model
            self.note(message, f"{evidence}No position reads another, so this may be an autoencoder.", fix, places)


def _may_be_meant(reading: Reading) -> bool:
    """Whether the targets are made as a task of its own would make them, and not as a slip in shifting by one does."""
    rows = len(reading.alignment.tokens)
    cuts = [(size_of(op.inputs[0]) - size_of(op.outputs[0])) // rows for op in reading.slicing]  # positions
    if reading.shift == 0:
        return reading.input_is_edited  # a denoiser, whose batch happened to stay clean
    if reading.shift == 2:
        return 1 not in cuts  # one cut of two positions, to predict two ahead
    return not cuts or min(cuts) < 0  # the input, delayed by padding, as in a test of memory


RULE = LabelShift
