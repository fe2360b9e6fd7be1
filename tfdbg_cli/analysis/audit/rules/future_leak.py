"""A model that is trained to predict the next token can read it."""

from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.probes.rule import Outcome, ProbingRule
from tfdbg_cli.analysis.audit.rule import Manual


class FutureLeak(ProbingRule):
    name = "future-leak"
    manual = Manual(
        summary="A next-token model can read the token that it must predict.",
        explanation="""
            The training loss looks excellent, and the model cannot generate, since there is then no future to read.
            The usual causes are a missing or misplaced causal mask, a bidirectional layer, and a convolution that is
            padded on both sides. The rule replays the step with one token changed, and sees whether the logits move
            whose target that token is. Encoders, and prefixes that the loss leaves out, may look both ways.
        """,
        before="""
            import torch
            import torch.nn.functional as F
            from torch import nn

            embed, qkv, head = nn.Embedding(30, 8), nn.Linear(8, 24), nn.Linear(8, 30)
            optimizer = torch.optim.SGD(nn.ModuleList([embed, qkv, head]).parameters(), lr=0.1)
            for tokens in torch.randint(30, (3, 4, 11)):
                q, k, v = qkv(embed(tokens[:, :-1])).chunk(3, -1)
        """,
        wrong="x = F.scaled_dot_product_attention(q, k, v)",
        right="x = F.scaled_dot_product_attention(q, k, v, is_causal=True)",
        after="""
            #
                loss = F.cross_entropy(head(x).flatten(0, 1), tokens[:, 1:].flatten())
                optimizer.zero_grad()
                loss.backward()
                optimizer.step()
        """,
        indent=4,
    )

    def judge(self, outcome: Outcome) -> None:
        leak = outcome.leak
        if leak is None or self.findings:
            return
        reading = leak.reading
        evidence = (
            f"A replay changed token {reading.position} of row {reading.row}. The logits at position "
            f"{reading.position - 1}, whose target is that token, moved by {reading.answer_change:.2g}."
        )
        places = [Place.of(reading.alignment.comparison.execution, "the loss reads the next tokens")]
        if leak.first:
            evidence += f" The first op at which an earlier position moved is {leak.first.node.name}."
            places.insert(0, Place.of(leak.first, "an earlier position reads a later one"))
        if leak.masking and Place.of(leak.masking).line != places[0].line:
            places.insert(0, Place.of(leak.masking, "this mask lets later positions through"))
        if leak.is_encoded:
            self.note(
                "A summary of the whole sequence tells the model about the tokens that it is trained to predict.",
                evidence,
                "This is right for an autoencoder. Otherwise, summarise only the positions so far.",
                places,
            )
        else:
            self.report(
                "The model can read the token that it is trained to predict.",
                evidence,
                "Let each position read only itself and earlier ones: mask attention before its softmax, pad a "
                "convolution on the left only, and run a recurrent layer forwards only.",
                places,
            )


RULE = FutureLeak
