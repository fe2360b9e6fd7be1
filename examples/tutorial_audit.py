"""A classifier whose loss falls, although it has two mistakes. See docs/tutorials/audit.md."""

import torch
from torch import nn

torch.manual_seed(0)
features = torch.randn(256, 8)
labels = features[:, :3].argmax(1)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
model[2] = nn.Linear(16, 3)

for epoch in range(1, 11):
    for x, y in zip(features.split(32), labels.split(32), strict=True):
        model.zero_grad()
        loss = nn.functional.cross_entropy(model(x).softmax(1), y)
        loss.backward()
        optimizer.step()
    print(f"epoch {epoch}: loss {loss.item():.2f}")
