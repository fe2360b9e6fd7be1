"""How soon the full screen answers, from a key sent to a pseudo-terminal until the new screen has been read back."""

import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path

import onnx
from onnx import TensorProto, helper

from benchmarks.harness import Figure
from tests.terminal import Terminal

PAGES = 21


def measure() -> Iterator[Figure]:
    paint, imports = map(min, zip(*((_first_paint(), _libraries_alone()) for _ in range(3)), strict=True))
    yield Figure("demo, first paint", paint * 1e3, "ms", at_most=1000)
    yield Figure("demo, first paint", paint / imports, "x importing onnx, onnxruntime and urwid")
    shape = helper.make_tensor("shape", TensorProto.INT64, [2], [10_000, 10_000])
    wide = [helper.make_node("Expand", ["x", "shape"], ["y"])]
    yield Figure("paging 100 million elements", _paging(wide, [shape], "print_tensor y -a"), "ms", at_most=50)
    names = ["x", *(f"layer{number}/out" for number in range(1, 100_000)), "y"]
    deep = [helper.make_node("Neg", [before], [after]) for before, after in pairwise(names)]
    yield Figure("paging 100,000 nodes", _paging(deep, [], "list_tensors"), "ms", at_most=50)


def _first_paint() -> float:
    start = time.perf_counter()
    with Terminal(["tfdbg"]) as terminal:
        terminal.wait_for_prompt()
        return time.perf_counter() - start


def _libraries_alone() -> float:
    start = time.perf_counter()
    subprocess.run([sys.executable, "-c", "import onnx, onnxruntime, urwid, os; os._exit(0)"], check=True)
    return time.perf_counter() - start


def _paging(nodes: list[onnx.NodeProto], weights: list[TensorProto], command: str) -> float:
    """The median milliseconds for a page, at 120x40."""
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, size) for name, size in (("x", [1]), ("y", None)))
    graph = helper.make_graph(nodes, "paging", [x], [y], weights)
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.onnx")
        onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", 20)]), path)
        with Terminal(["tfdbg", "--no-optimize", "-x", "run", "-x", command, path], 120, 40, timeout=600) as terminal:
            terminal.wait_for_prompt()
            assert f"{command} · line" in terminal.text, terminal.text
            return statistics.median(_page_down(terminal) for _ in range(PAGES)) * 1e3


def _page_down(terminal: Terminal) -> float:
    """Until the bytes arrive: the emulator's own time to digest them is not the product's."""
    start = time.perf_counter()
    terminal.press("page down")
    terminal.child.expect_exact(b"searches", timeout=60)  # the end of the status row, which is drawn last
    return time.perf_counter() - start
