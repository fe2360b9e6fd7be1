"""`training.py MISTAKE [RANKS START_METHOD]`: data-parallel training on loopback, in which one rank makes a mistake."""

import ctypes
import os
import sys
import time

import torch
import torch.distributed as dist


def is_enough():
    seen = torch.tensor(int(os.path.exists("enough")))
    dist.all_reduce(seen)
    return bool(seen)


def train(rank, ranks, mistake):
    dist.init_process_group("gloo", rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    model = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(4, 1))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    is_culprit = rank == ranks // 2
    for step in range(1, 7):
        is_due = is_culprit and step == 3
        if is_due and mistake == "leave":
            break
        output = model(torch.randn(8, 4))
        if is_due and mistake == "sleep":
            time.sleep(600)
        if is_due and mistake == "barrier":
            dist.barrier()
        while is_due and mistake == "gil":
            time.sleep(1.2)
            ctypes.PyDLL(None).sleep(600)
        if is_due and mistake == "raise":
            output = output @ torch.ones(3, 3)
        loss = torch.sqrt(output.square() + (-100 if is_due and mistake == "nan" else 1)).mean()
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        open("training", "w").close()
        while mistake == "endless" and not is_enough():
            model(torch.ones(8, 4)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            time.sleep(0.02)
    os.write(2, f"rank {rank} is done\n".encode())
    dist.destroy_process_group()


if __name__ == "__main__":
    mistake, *started = sys.argv[1:]
    if started:
        import torch._dynamo  # which every optimizer loads

        ranks = int(started[0])
        torch.multiprocessing.start_processes(train, (ranks, mistake), ranks, start_method=started[1])
    else:
        rank, ranks = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
        if mistake == "twice":
            dist.init_process_group("gloo")
            dist.barrier()
            dist.destroy_process_group()
            open(f"free-{rank}", "w").close()
            while not os.path.exists("free-0"):  # torch needs rank 0 to have closed the first store
                time.sleep(0.01)
        train(rank, ranks, mistake)
