"""What capture does for an accelerator, with the CPU standing in for one. The tests in ../gpu need a real one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, watched, write
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.trace.control import Level, Plan
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.statistics import measure

torch = pytest.importorskip("torch")


@pytest.fixture
def copies(as_accelerator, monkeypatch):
    """The sizes of the whole tensors that are copied to the host."""
    from tfdbg_cli.runtimes.torch.capture import reader

    sizes, to_value = [], reader.to_value
    monkeypatch.setattr(reader, "to_value", lambda native: sizes.append(native.numel()) or to_value(native))
    return sizes


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.int64, torch.bool])
@pytest.mark.parametrize("seed", range(4))
def test_statistics_by_blocks_are_those_of_the_whole(dtype, seed, as_accelerator, monkeypatch):
    monkeypatch.setattr(as_accelerator, "_BLOCK", 50)
    torch.manual_seed(seed)
    native = (torch.randn(3, 70, 4) * 9).to(dtype).transpose(1, 2)
    for number in (torch.nan, torch.inf, -torch.inf)[: seed * dtype.is_floating_point]:
        native[torch.rand(native.shape) < 0.02] = number
    ours, exact = as_accelerator.measure_on_device(native), measure(native.numpy())
    assert replace(ours, mean=exact.mean, std=exact.std) == exact
    assert (ours.mean, ours.std) == pytest.approx((exact.mean, exact.std), rel=1e-9)
    np.testing.assert_array_equal(ours.sample, exact.sample)


def test_a_full_device_does_not_hide_a_nan(as_accelerator, monkeypatch):
    measure_block, attempts = as_accelerator._measure_block, []

    def fail_every_first_try(block):
        attempts.append(block)
        if len(attempts) % 2:
            raise torch.OutOfMemoryError
        return measure_block(block)

    monkeypatch.setattr(as_accelerator, "_measure_block", fail_every_first_try)
    function, runs = watched(lambda x: x.log().sum(), Plan(Level.STATISTICS))
    function(-torch.ones(3))
    assert attempts
    assert find_fault(runs[0]).origins[0].execution.node.op == "aten.log"


@pytest.mark.parametrize("plan", [Plan(Level.CHECK), Plan(Level.VALUES, budget=0)], ids=["check", "no budget"])
def test_a_mask_is_not_copied_to_the_host(plan, copies):
    hidden = torch.ones(64, 64, dtype=torch.bool).triu(1)
    function, runs = watched(lambda x: (x.masked_fill(hidden, -torch.inf) * 2).softmax(-1), plan)
    function(torch.randn(64, 64))
    copies.clear()
    function(torch.randn(64, 64))
    assert runs[1].results[0].finite
    assert not copies


def test_a_failure_that_the_device_reports_late_is_blamed_on_its_op(as_accelerator, monkeypatch, tmp_path):
    def wait_for(natives):
        if any(native.dtype is torch.int16 for native in natives):
            raise RuntimeError("CUDA error: device-side assert triggered")

    monkeypatch.setattr(as_accelerator, "wait_for", wait_for)
    path = write(tmp_path, "x = torch.from_numpy(np.ones(3)) * 2\nx = x.short()  # origin\nprint(x + 1)")
    finding = check(path)[1]
    assert (finding.verdict, finding.origins[0].execution.node.location().line) == ("error", marked_line(path))


def test_the_padding_of_an_attention_kernel_is_not_blamed():
    def attend(query, key, value, *settings, **scale):
        logsumexp = torch.full((*query.shape[:2], 32), torch.inf)
        logsumexp[..., : query.shape[2]] = 1
        return value.clone(), logsumexp, torch.zeros((), dtype=torch.long), torch.zeros((), dtype=torch.long)

    def differentiate(gradient, query, *others, **scale):
        return query * torch.nan, query.clone(), query.clone(), None

    def step(x):
        torch.ops.aten._scaled_dot_product_efficient_attention(x, x, x, None, True)[0].sum().backward()

    library = torch.library.Library("aten", "IMPL")
    try:
        library.impl("_scaled_dot_product_efficient_attention", attend, "CPU")
        library.impl("_scaled_dot_product_efficient_attention_backward", differentiate, "CPU")
        function, runs = watched(step, Plan(Level.CHECK))
        function(torch.ones(1, 2, 5, 4, requires_grad=True))
    finally:
        library._destroy()
    assert [origin.execution.node.phase for origin in find_fault(runs[0]).origins] == ["backward"]


def test_only_the_mask_of_a_fused_dropout_is_a_random_draw():
    function, runs = watched(lambda x: torch.native_dropout(x, 0.5, True)[0])
    output = function(torch.ones(20))
    draw, apply = runs[0].executions
    assert (draw.node.kind, list(draw.inputs), apply.node.kind) == (OpKind.RANDOM, [], OpKind.ELEMENTWISE)
    np.testing.assert_array_equal(apply.inputs[1].value() * 2, output)


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch, tmp_path):
    class Graph:
        capture_begin = capture_end = replay = lambda self: None

    from tfdbg_cli.runtimes.torch.hooks import outside, patches

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(patches, "_SCRIPT_REPLACEMENTS", outside.replacements(patches._tracer))
    source = """
        graph, x = torch.cuda.CUDAGraph(), torch.ones(2).exp()
        graph.capture_begin(); y = x.log(); graph.capture_end()
        graph.replay()
        print(y.sum())
        """
    (run,) = runs_of(write(tmp_path, source))
    assert "aten.log" not in [node.op for node in run.nodes()]
    assert [unseen.part for unseen in run.unseen] == ["the ops of a CUDA graph"]
