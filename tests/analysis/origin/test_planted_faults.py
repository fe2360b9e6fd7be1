"""Random graphs, full of harmless masks and discarded NaNs, with one fault planted where it is known to be."""

import numpy as np
import pytest

from tests.onnx_models import build, floats, node
from tests.support import debug

SIDE = 4


class RandomGraph:
    """Every tensor is SIDE x SIDE and stays small."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.nodes, self.weights, self.tensors = [], {}, ["x"]
        self.feed = {"x": self.random()}

    def random(self):
        return floats(self.rng.normal(size=(SIDE, SIDE)) / 2)

    def weight(self, value):
        name = f"w{len(self.weights)}"
        self.weights[name] = value
        return name

    def add(self, op, *inputs, **attributes):
        self.nodes.append(node(op, f"n{len(self.nodes)}", list(inputs), **attributes))
        return self.nodes[-1].output[0]

    def grow(self, count):
        for _ in range(count):
            last, other = self.tensors[-1], self.rng.choice(self.tensors)
            self.tensors.append(self.rng.choice(BLOCKS)(self, last, str(other)))


def masked_softmax(graph, last, other):
    mask = graph.weight(floats(np.triu(np.full((SIDE, SIDE), -np.inf), 1)))
    return graph.add("Softmax", graph.add("Add", last, mask))


def log_mask_softmax(graph, last, other):
    return graph.add("Softmax", graph.add("Add", last, graph.add("Log", graph.weight(floats([1, 1, 1, 0])))))


def discarded_nan(graph, last, other):
    """The NaNs mingle with the data, and are cut away again."""
    spoiled = graph.add("Sqrt", graph.weight(-np.abs(graph.random())))
    joined = graph.add("Neg", graph.add("Concat", spoiled, last, axis=0))
    return graph.add("Gather", joined, graph.weight(SIDE + graph.rng.permutation(SIDE)))


BLOCKS = [
    lambda graph, last, other: graph.add("MatMul", last, graph.weight(graph.random())),
    lambda graph, last, other: graph.add("Gemm", last, graph.weight(graph.random()), transB=1),
    lambda graph, last, other: graph.add("Add", last, other),
    lambda graph, last, other: graph.add("Sub", other, last),
    lambda graph, last, other: graph.add("Transpose", last),
    lambda graph, last, other: graph.add("Sub", last, graph.add("ReduceMean", last, axes=[1])),
    lambda graph, last, other: graph.add("LayerNormalization", last, graph.weight(floats(np.ones(SIDE)))),
    masked_softmax,
    log_mask_softmax,
    discarded_nan,
]


def plant(graph):
    """Spoil one element. Returns what must be blamed."""
    index = [int(at) for at in graph.rng.integers(SIDE, size=2)]
    op, good, bad = [("Sqrt", 2, -1), ("Log", 2, 0), ("Exp", 1, 200), ("Reciprocal", 2, 0), (None, 0.5, np.nan)][
        graph.rng.integers(5)
    ]
    operand = floats(good + graph.random() / 10)
    operand[tuple(index)] = bad
    source = graph.weight(operand)
    spoiled = graph.add(op, source) if op else source
    graph.tensors.append(graph.add("Mul", graph.add("Cos", graph.tensors[-1]), spoiled))
    return {"tensor": spoiled, "index": index}


def finding_of(graph):
    model = build(graph.nodes, graph.feed, graph.weights)
    (result,), records = debug(model.session, ["run", "why"], model.run)
    return np.isfinite(result).all(), records[1]["data"]


@pytest.mark.parametrize("seed", range(60))
def test_a_planted_fault_is_the_only_origin(seed):
    graph = RandomGraph(seed)
    graph.grow(graph.rng.integers(6))
    expected = plant(graph)
    graph.grow(graph.rng.integers(6))
    finite, finding = finding_of(graph)
    # A softmax can absorb a -inf.
    assert [{key: origin[key] for key in expected} for origin in finding["origins"]] == ([] if finite else [expected])


@pytest.mark.parametrize("seed", range(20))
def test_a_graph_with_nothing_planted_raises_no_alarm(seed):
    graph = RandomGraph(seed)
    graph.grow(10)
    finite, finding = finding_of(graph)
    assert finite
    assert finding["verdict"] == "healthy"
