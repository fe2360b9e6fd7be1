"""Training on a data set that has one bad sample. See docs/tutorials/pytorch.md."""

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

torch.manual_seed(0)
features = torch.randn(512, 6)
prices = (features[:, :1] + 3).exp()
prices[137] = -20  # a refund

model = nn.Sequential(nn.Linear(6, 32), nn.ReLU(), nn.Linear(32, 1))
optimizer = torch.optim.AdamW(model.parameters(), lr=0.02)
for x, price in DataLoader(TensorDataset(features, prices), batch_size=8, shuffle=True):
    loss = (model(x) - price.log()).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
print(f"final loss {loss.item():.2f}")
