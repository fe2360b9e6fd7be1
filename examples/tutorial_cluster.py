"""A data-parallel job that hangs after a few steps. See docs/tutorials/cluster.md."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

dist.init_process_group("gloo")
rank = dist.get_rank()
torch.manual_seed(rank)
model = DistributedDataParallel(nn.Linear(4, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)

for step in range(1, 41):
    features = torch.randn(8, 4)
    loss = (model(features) - features.sum(1, keepdim=True)).square().mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    if rank == 0 and step % 20 == 0:
        torch.save(model.module.state_dict(), "checkpoint.pt")
        dist.barrier()

dist.destroy_process_group()
