"""Small programs, and backends that are broken on purpose."""

import inspect

import torch
from functorch.compile import make_boxed_func
from torch._dynamo.backends.common import aot_autograd


def swapping(old, new):
    def miscompile(graph, inputs):
        for node in graph.graph.nodes:
            if node.target is old:
                node.target = new
        graph.recompile()
        return graph

    return miscompile


def swapping_backward(old, new):
    def boxed(compile):
        return lambda graph, inputs: make_boxed_func(compile(graph, inputs))

    return aot_autograd(fw_compiler=boxed(lambda graph, inputs: graph), bw_compiler=boxed(swapping(old, new)))


def nan_forward():
    return swapping(torch.tanh, torch.log)


def wrong_forward():
    return swapping(torch.tanh, lambda x: torch.tanh(x) * 1.001)


def nan_backward():
    return swapping_backward(torch.ops.aten.tanh_backward.default, lambda gradient, y: gradient * y.log())


def wrong_backward():
    return swapping_backward(torch.ops.aten.tanh_backward.default, lambda gradient, y: gradient * (1 - y))


class Net(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = torch.nn.Linear(8, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 4)
        self.dropout = torch.nn.Dropout(0.3)

    def forward(self, x):
        x = self.dropout(self.norm(self.first(x)))
        x = torch.tanh(x)
        return self.last(x.sin())


def line_of(function, text):
    lines, first = inspect.getsourcelines(function)
    return first + next(count for count, line in enumerate(lines) if text in line)


TANH_LINE = line_of(Net.forward, "tanh")
