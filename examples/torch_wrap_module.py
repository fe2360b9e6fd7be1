"""Wraps a module, so that each call of it opens the debugger. Try `run`, then `why`.

    python examples/torch_wrap_module.py

The second sequence is padded on the left, so its first positions have nothing to attend to.
"""

import torch
from torch import nn

import tfdbg_cli


class Attention(nn.Module):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.qkv = nn.Linear(width, 3 * width)

    def forward(self, x: torch.Tensor, padding: torch.Tensor) -> torch.Tensor:
        query, key, value = self.qkv(x).chunk(3, dim=-1)
        with tfdbg_cli.scope("scores"):
            future = torch.ones(x.shape[1], x.shape[1], dtype=torch.bool).triu(1)
            scores = (query @ key.mT).masked_fill(future | padding[:, None], -torch.inf)
        return scores.softmax(-1) @ value


torch.manual_seed(0)
model = tfdbg_cli.wrap(Attention(8))
output = model(torch.randn(2, 5, 8), padding=torch.arange(5) < torch.tensor([[0], [2]]))
print("finite:", bool(output.isfinite().all()))
