"""`rescued_training.py RESCUE [VARIANT]`: trains with a bad row, then as if rescued, and saves both results.

RESCUE is "skipped" or "mended".
"""

import json
import sys

import torch
import torch.distributed as dist
from torch import nn


def train(is_rescued):
    generator = torch.Generator().manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Linear(6, 1))
    for weight in model.parameters():
        nn.init.normal_(weight, generator=generator)
    model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), 0.01)
    data = torch.rand(6, dist.get_world_size(), 8, 4, generator=generator) + 1
    bad_steps = [2, 3] if "twice" in sys.argv else [2]
    culprits = [0, 1] if "both" in sys.argv else [1]
    for step in range(6):
        batch = data[step, dist.get_rank()]
        if step in bad_steps and dist.get_rank() in culprits and "buffer" not in sys.argv:
            batch[5, 2] = 1 if is_rescued else -1
        if step in bad_steps and is_rescued and sys.argv[1] == "skipped":
            continue
        if step in bad_steps and dist.get_rank() in culprits and "buffer" in sys.argv and not is_rescued:
            model.module[1].running_var[0] = torch.inf
        counts = [torch.empty((), dtype=torch.int64) for _ in range(dist.get_world_size())]
        dist.all_gather(counts, torch.tensor(len(batch) + dist.get_rank()))  # as the Trainer does with its tokens
        loss = model(batch.log()).square().sum() / sum(counts)
        if "logs" in sys.argv:
            dist.all_reduce(loss.detach().clone())
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        optimizer.step()
        optimizer.zero_grad()
    return torch.cat([weight.detach().flatten() for weight in model.parameters()]).tolist()


dist.init_process_group("gloo")
weights = train(is_rescued=False)
with open(f"weights-{dist.get_rank()}", "w") as file:
    json.dump([weights, train(is_rescued=True)], file)
dist.destroy_process_group()
