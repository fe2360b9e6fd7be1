"""Rotary positions, which bfloat16 cannot count beyond 256. Nothing overflows, yet late tokens come out wrong.

Usage: tfdbg diff "examples/precision_positions.py float32" "examples/precision_positions.py bfloat16"
       tfdbg -x run -x "precision bfloat16" examples/precision_positions.py
"""

import sys

import torch


class Rotary(torch.nn.Module):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        positions = torch.arange(len(x)).to(x.dtype)
        angles = positions.float()[:, None] * torch.tensor([1.0, 0.5, 0.25, 0.125])
        cos, sin = angles.cos().to(x.dtype), angles.sin().to(x.dtype)
        a, b = x.chunk(2, dim=-1)
        return torch.cat([a * cos - b * sin, a * sin + b * cos], dim=-1)


dtype = getattr(torch, sys.argv[1] if sys.argv[1:] else "float32")
torch.manual_seed(0)
model = torch.nn.Sequential(torch.nn.Linear(8, 8), torch.nn.Tanh(), Rotary(), torch.nn.Linear(8, 8)).to(dtype)
with torch.no_grad():
    print(model(torch.randn(1024, 8).to(dtype)).shape)
