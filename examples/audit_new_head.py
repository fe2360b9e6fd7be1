"""A classifier whose loss falls, although its last layer never learns. Try: tfdbg audit examples/audit_new_head.py"""

import torch
from torch import nn

torch.manual_seed(0)
features = torch.randn(256, 8)
labels = features[:, :3].argmax(1)

model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 10))
optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)
model[2] = nn.Linear(16, 3)

for _ in range(1000):
    for x, y in zip(features.split(32), labels.split(32), strict=True):
        model.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()
