"""Small PyTorch models of the usual kinds, and their ONNX exports."""

import warnings

import pytest
import torch
from torch import nn


class Block(nn.Module):
    def __init__(self, width=32, heads=4):
        super().__init__()
        self.heads = heads
        self.norm1, self.norm2 = nn.LayerNorm(width), nn.LayerNorm(width)
        self.query, self.key, self.value, self.out = (nn.Linear(width, width) for _ in range(4))
        self.up, self.down = nn.Linear(width, 2 * width), nn.Linear(2 * width, width)

    def forward(self, x):
        h = self.norm1(x)
        q, k, v = (
            each(h).unflatten(-1, (self.heads, -1)).transpose(1, 2) for each in (self.query, self.key, self.value)
        )
        weights = torch.softmax(q @ k.transpose(-1, -2) / q.shape[-1] ** 0.5, dim=-1)
        x = x + self.out((weights @ v).transpose(1, 2).flatten(2))
        return x + self.down(nn.functional.gelu(self.up(self.norm2(x))))


def transformer():
    torch.manual_seed(0)
    return nn.Sequential(Block(), Block(), nn.Linear(32, 10), nn.Tanh()).eval(), torch.randn(2, 12, 32)


def fused():
    """PyTorch runs its attention and its GELU as one op each, which the export spells out."""
    torch.manual_seed(0)
    layers = (nn.TransformerEncoderLayer(32, 4, 64, activation="gelu", batch_first=True) for _ in range(2))
    return nn.Sequential(*layers).eval(), torch.randn(2, 12, 32)


class Residual(nn.Module):
    def __init__(self, width=8):
        super().__init__()
        self.body = nn.Sequential(
            nn.Conv2d(width, width, 3, padding=1),
            nn.BatchNorm2d(width),
            nn.ReLU(inplace=True),
            nn.Conv2d(width, width, 3, padding=1),
        )
        nn.init.normal_(self.body[1].running_mean)
        nn.init.uniform_(self.body[1].running_var, 0.3, 2)

    def forward(self, x):
        h = self.body(x)
        return torch.relu(x + h * torch.sigmoid(h))


def convolutional():
    torch.manual_seed(0)
    layers = [nn.Conv2d(3, 8, 3), Residual(), nn.MaxPool2d(2), Residual(), nn.AdaptiveAvgPool2d(1), nn.Flatten()]
    return nn.Sequential(*layers, nn.Linear(8, 16), nn.Softmax(-1)).eval(), torch.randn(2, 3, 18, 18)


def exported(module, *arguments, dynamo=True):
    import io

    import onnx

    with warnings.catch_warnings(action="ignore"):
        if dynamo:
            pytest.importorskip("onnxscript")
            return torch.onnx.export(module, arguments, dynamo=True, verbose=False).model_proto
        file = io.BytesIO()
        torch.onnx.export(module, arguments, file, dynamo=False, opset_version=17)
        return onnx.load_from_string(file.getvalue())
