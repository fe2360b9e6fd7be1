"""Contrastive training whose loss falls nicely, and then is NaN. See docs/tutorials/overnight.md.

With --stable it uses PyTorch's own loss, and trains to the end.
"""

import sys

import torch
from torch import nn


class Matcher(nn.Module):
    def __init__(self):
        super().__init__()
        self.encoder = nn.Linear(16, 8)
        self.log_scale = nn.Parameter(torch.tensor(1.0))

    def forward(self, left, right):
        left = nn.functional.normalize(self.encoder(left))
        right = nn.functional.normalize(self.encoder(right))
        return self.log_scale.exp() * (left @ right.T)


def contrastive_loss(logits):
    if "--stable" in sys.argv:
        return nn.functional.cross_entropy(logits, torch.arange(len(logits)))
    odds = logits.exp()
    return -(odds.diagonal() / odds.sum(dim=1)).log().mean()


torch.manual_seed(0)
model = Matcher()
optimizer = torch.optim.Adam(model.parameters(), lr=0.2, betas=(0.5, 0.5))
for step in range(1, 36):
    items = torch.randn(32, 16)
    loss = contrastive_loss(model(items, items + 0.01 * torch.randn(32, 16)))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if step % 5 == 0:
        print(f"step {step}: loss {loss.item():.4f}")
