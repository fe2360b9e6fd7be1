"""A training script with a fault in its backward pass, and nothing of tfdbg in it.

    tfdbg check examples/torch_train.py
    tfdbg --stop fault examples/torch_train.py

In the fourth batch two samples are the same. Their distance is 0, where a square root has no derivative.
"""

import torch
from torch import nn


class PairLoss(nn.Module):
    def forward(self, left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
        distance = (left - right).pow(2).sum(-1).sqrt()
        return torch.relu(1 - distance).mean()


torch.manual_seed(0)
encoder = nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 4))
criterion = PairLoss()
optimizer = torch.optim.AdamW(encoder.parameters())

for step in range(1, 7):
    left, right = torch.randn(8, 6), torch.randn(8, 6)
    if step == 4:
        right[5] = left[5]
    loss = criterion(encoder(left), encoder(right))
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print(f"step {step}: loss {loss.item():.4f}")
