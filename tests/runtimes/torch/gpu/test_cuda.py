"""Run with `pytest tests/runtimes/torch/gpu`. Every test skips without a CUDA device."""

import json
import subprocess
import sys

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, watched, write
from tfdbg_cli.analysis.origin.search import find_fault

torch = pytest.importorskip("torch")
pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")

GRAPH = """
x = torch.ones(4, device="cuda")
x.log()
graph = torch.cuda.CUDAGraph()
with torch.cuda.graph(graph):
    y = x.log()
for number in (1, {second}):
    x.fill_(number)
    graph.replay()  # origin
    print(y.sum().item())
"""


def origin_op(folder, source):
    path = write(folder, source)
    node = check(path)[1].origins[0].execution.node
    assert node.location().line == marked_line(path)
    return node.op


def test_a_nan_made_on_a_side_stream_and_copied_without_blocking(tmp_path):
    source = """
        x, side = torch.rand(4096, 4096, device="cuda"), torch.cuda.Stream()
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = (-(x @ x)).sqrt()  # origin
            host = y.to("cpu", non_blocking=True)
        side.synchronize()
        print(host.sum().item())
        """
    assert origin_op(tmp_path, source) == "aten.sqrt"


def test_a_copy_to_the_host_is_not_read_before_it_lands(tmp_path):
    source = """
        host = torch.from_numpy(np.full((4096, 4096), np.nan, "float32")).pin_memory()
        host.copy_(torch.ones(4096, 4096, device="cuda"), non_blocking=True)
        torch.cuda.synchronize()
        print(host.sum().item())
        """
    assert check(write(tmp_path, source))[1].verdict == "healthy"


def test_a_graph_is_captured_and_its_replay_is_reported_as_unseen(tmp_path):
    runs = runs_of(write(tmp_path, GRAPH.format(second=2)))
    assert {unseen.part for run in runs for unseen in run.unseen} == {"the ops of a CUDA graph"}


def test_a_nan_from_a_graph_is_blamed_on_its_replay(tmp_path):
    assert origin_op(tmp_path, GRAPH.format(second=-1)) == "CUDAGraph.replay"


@pytest.mark.parametrize(("how", "op"), [("fused", "aten._fused_adam_"), ("foreach", "aten._foreach_addcdiv_")])
def test_one_weight_of_a_fused_update(how, op, tmp_path):
    source = f"""
        a, b = (nn.Parameter(torch.ones(2, device="cuda")) for _ in range(2))
        optimizer = torch.optim.Adam([a, b], eps=0, {how}=True)
        (a + 0 * b).sum().backward()
        optimizer.step()  # origin
        """
    assert origin_op(tmp_path, source) == op


@pytest.mark.parametrize("backend", ["EFFICIENT_ATTENTION", "FLASH_ATTENTION", "MATH"])
def test_an_attention_kernel_is_not_blamed_for_a_nan_that_passes_through(backend, tmp_path):
    source = f"""
        from torch.nn.attention import SDPBackend, sdpa_kernel
        x = torch.randn(1, 2, 5, 64, device="cuda", dtype=torch.float16, requires_grad=True)
        with sdpa_kernel(SDPBackend.{backend}):
            y = F.scaled_dot_product_attention(x, x, x, is_causal=True) * 0
        y = y.sqrt()  # origin
        y.sum().backward()
        """
    path = write(tmp_path, source)
    assert {origin.execution.node.location().line for origin in check(path)[1].origins} == {marked_line(path)}


def test_a_triton_kernel_is_named_by_the_function_that_launches_it(tmp_path):
    pytest.importorskip("triton")
    source = """
        import triton, triton.language as tl
        @triton.jit
        def log_kernel(source, target, size: tl.constexpr):
            places = tl.arange(0, size)
            tl.store(target + places, tl.log(tl.load(source + places)))
        def fast_log(x):
            out = torch.empty_like(x)  # origin
            log_kernel[(1,)](x, out, 16)
            return out
        print(fast_log(torch.rand(16, device="cuda") - 2).sum().item())
        """
    assert origin_op(tmp_path, source) == "fast_log"


def test_a_device_side_assert_is_blamed_on_its_op(tmp_path):
    source = """
        table = nn.Embedding(4, 2).cuda()
        rows = table(torch.tensor([9], device="cuda"))  # origin
        print((rows * 2).sum().item())
        """
    path = write(tmp_path, source)
    # The assert leaves the process unable to use the device.
    command = [sys.executable, "-m", "tfdbg_cli", "check", "--json", str(path)]
    output = subprocess.run(command, capture_output=True, text=True, check=False).stdout
    report = json.loads(output.splitlines()[-1])
    assert (report["verdict"], report["origin"]["line"]) == ("error", marked_line(path))


def test_an_op_is_repeated_on_its_device(tmp_path):
    function, runs = watched(lambda x: x.log())
    function(-torch.ones(3, device="cuda"))
    execution = find_fault(runs[0]).origins[0].execution
    reproduction = runs[0].runtime.export(runs[0], execution, tmp_path)
    assert reproduction.shows_fault
    assert any("cuda" in file.read_text() for file in reproduction.files if file.suffix == ".py")


def test_light_watching_costs_less_than_a_full_check(capsys):
    from benchmarks.gpu import measure

    figures = list(measure())
    with capsys.disabled():
        print("", *(figure.row() for figure in figures), sep="\n")
    light, full = figures
    assert light.value < full.value
