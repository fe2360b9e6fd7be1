"""The parts that the manual's programs for these rules have in common."""

DATA = """
import torch
import torch.nn.functional as F
from torch import nn

torch.manual_seed(0)
inputs = torch.randn(96, 8)
labels = inputs[:, :3].argmax(1)
batches = list(zip(inputs[:64].split(8), labels[:64].split(8)))
"""
MODEL = "model = nn.Sequential(nn.Linear(8, 16), nn.ReLU(), nn.Linear(16, 3))\n"
OPTIMIZER = "optimizer = torch.optim.Adam(model.parameters(), lr=1e-2)\n"
LOOP = """
for x, y in batches:
    loss = F.cross_entropy(model(x), y)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
RANKS = "torch.distributed.init_process_group('gloo')\n"
REPLICAS = "model = nn.parallel.DistributedDataParallel(model)\n"
END_RANKS = "torch.distributed.destroy_process_group()\n"
