"""The correct look-alikes of replicas-drift and same-data."""

import pytest

from tests.analysis.audit.auditing import audit_ranks
from tests.analysis.audit.mutations.training import RANKS

pytest.importorskip("torch")

NO_SYNC_AND_BUFFERS = """
model = nn.Sequential(nn.Linear(6, 8), nn.BatchNorm1d(8), nn.Linear(8, 3))
model = nn.parallel.DistributedDataParallel(model, broadcast_buffers=False)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for first, second in torch.arange(96).view(4, 2, 2, 6)[:, dist.get_rank()]:
    with model.no_sync():
        F.cross_entropy(model(x[first]), y[first]).backward()
    F.cross_entropy(model(x[second]), y[second]).backward()
    optimizer.step()
    optimizer.zero_grad()
"""
TENSOR_PARALLEL_SHARDS = """
from torch.distributed.nn.functional import all_reduce

shard = nn.Sequential(nn.Linear(3, 8), nn.Tanh(), nn.Linear(8, 3))
optimizer = torch.optim.SGD(shard.parameters(), 0.1)
for inputs, targets in zip(x.split(24), y.split(24)):
    optimizer.zero_grad()
    F.cross_entropy(all_reduce(shard(inputs.chunk(2, 1)[dist.get_rank()])), targets).backward()
    optimizer.step()
"""
SYNTHETIC_BENCHMARK = """
model = nn.parallel.DistributedDataParallel(nn.Linear(6, 3))
optimizer = torch.optim.SGD(model.parameters(), 0.1)
for _ in range(4):
    optimizer.zero_grad()
    F.cross_entropy(model(torch.randn(96, 6)), y).backward()
    optimizer.step()
"""


@pytest.mark.parametrize(
    "ending", [NO_SYNC_AND_BUFFERS, TENSOR_PARALLEL_SHARDS, SYNTHETIC_BENCHMARK], ids=["no_sync", "shards", "benchmark"]
)
def test_ranks_that_are_meant_to_differ_or_agree_are_no_finding(ending):
    assert audit_ranks(f"SEED = 0{RANKS}{ending}dist.destroy_process_group()")["findings"] == []
