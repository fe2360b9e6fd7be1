"""`fork_ranks.py RANKS PORT ARGUMENTS` runs tfdbg as torchrun would, but pays for importing torch only once."""

import multiprocessing
import os
import sys

from tfdbg_cli.app.cli.entry import main


def run_rank(rank, ranks, port):
    os.environ.update(RANK=str(rank), WORLD_SIZE=ranks, MASTER_ADDR="127.0.0.1", MASTER_PORT=port)
    sys.exit(main())


if __name__ == "__main__":
    import torch._dynamo  # noqa: F401 (which every optimizer loads)

    ranks, port = sys.argv.pop(1), sys.argv.pop(1)
    fork = multiprocessing.get_context("fork")
    workers = [fork.Process(target=run_rank, args=(rank, ranks, port)) for rank in range(int(ranks))]
    for worker in workers:
        worker.start()
    for worker in workers:
        worker.join()
    sys.exit(max(worker.exitcode for worker in workers))
