"""Data-parallel training in which one rank meets one bad sample, and the all-reduce hands its NaN to every rank.

torchrun --nproc-per-node 4 -m tfdbg_cli record -o night examples/ddp_bad_sample.py
tfdbg check night
"""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

STEPS, BAD_STEP = 6, 3


def batch_of(step: int) -> tuple[torch.Tensor, torch.Tensor]:
    features, prices = torch.randn(8, 4), torch.rand(8, 1) + 1
    if step == BAD_STEP and dist.get_rank() == dist.get_world_size() - 1:
        prices[5] = -20  # a refund
    return features, prices


def main() -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = DistributedDataParallel(nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1)))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
    for step in range(STEPS):
        features, prices = batch_of(step)
        predicted = model(features)
        target = torch.log(prices)
        loss = (predicted - target).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        if dist.get_rank() == 0:
            print(f"step {step}: loss {loss.item():.6f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
