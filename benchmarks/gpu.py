"""The cost of watching PyTorch on a CUDA device, by the wall clock. Without one, it measures nothing."""

import statistics
import time
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext

import torch

from benchmarks.harness import Figure
from tfdbg_cli.app.checker import Checker
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.torch.adapter import TorchAdapter


def measure() -> Iterator[Figure]:
    if not torch.cuda.is_available():
        return
    layer = torch.nn.TransformerEncoderLayer(768, 12, 3072, batch_first=True)
    model, x = torch.nn.TransformerEncoder(layer, 6).cuda(), torch.randn(16, 256, 768, device="cuda")
    optimizer = torch.optim.AdamW(model.parameters(), 1e-5, fused=True)

    def seconds(setting: AbstractContextManager[object]) -> float:
        with setting:
            for step in range(25):
                if step == 5:
                    torch.cuda.synchronize()
                    start = time.perf_counter()
                optimizer.zero_grad()
                model(x).square().mean().backward()
                optimizer.step()
            torch.cuda.synchronize()
            return time.perf_counter() - start

    def ratio(light: bool) -> float:
        watched = (seconds(TorchAdapter().install(Attachment(Checker(), light=light))) for _ in range(3))
        return statistics.median(cost / seconds(nullcontext()) for cost in watched)

    yield Figure("transformer step on a GPU under check --light", ratio(light=True), "x plain", at_most=1.05)
    yield Figure("transformer step on a GPU under check", ratio(light=False), "x plain")
