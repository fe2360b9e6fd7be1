import functools
from types import SimpleNamespace

import numpy as np
import pytest
import tvm
from numpy.testing import assert_allclose, assert_array_equal
from tvm import relax
from tvm.relax.frontend.onnx import from_onnx

from tests.onnx_models import build, floats, node
from tests.support import Collector, debug
from tfdbg_cli.analysis.origin.search import find_fault
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.runtimes.tvm.adapter import create_decorator
from tfdbg_cli.trace.control import Level, Plan

RANDOM = np.random.default_rng(0)
X = floats(RANDOM.uniform(1, 2, (4, 8)))
WEIGHTS = {
    name: floats(RANDOM.uniform(0.1, 1, shape)) for name, shape in {"wa": (8, 8), "wb": (8, 8), "bias": 8}.items()
}


def onnx_model():
    nodes = [
        node("Gemm", "left", ["x", "wa", "bias"]),
        node("MatMul", "right", ["x", "wb"]),
        node("Sqrt", "root", ["left_out"]),
        node("Relu", "relu_a", ["right_out"]),
        node("Relu", "relu_b", ["relu_a_out"]),
        node("Add", "join", ["root_out", "relu_b_out"]),
        node("Reshape", "fold", ["join_out", "shape"]),
        node("Softmax", "scores", ["fold_out"]),
    ]
    return build(nodes, {"x": X}, WEIGHTS | {"shape": np.array([2, 16])}, ["scores_out", "join_out"]).proto


def expected(x, root=None, wb=WEIGHTS["wb"]):
    root = np.sqrt(x @ WEIGHTS["wa"] + WEIGHTS["bias"]) if root is None else root
    return root + np.maximum(x @ wb, 0)


@functools.cache
def executable(pipeline=None):
    module = from_onnx(onnx_model(), {"x": list(X.shape)})
    return tvm.compile(relax.get_pipeline(pipeline)(module) if pipeline else module, "llvm")


def machine(pipeline=None):
    return relax.VirtualMachine(executable(pipeline), tvm.cpu())


def call_main(vm, x=X):
    return [tensor.numpy() for tensor in vm["main"](tvm.runtime.tensor(x))]


def watch(vm, plan=None):
    collector = Collector(plan)
    return create_decorator(None).decorate(vm, Attachment(collector)), collector.runs


def compiled(make, **inputs):
    """A VM for `make(builder, *variables)`."""
    builder = relax.BlockBuilder()
    variables = [relax.Var(name, relax.TensorType(shape, dtype)) for name, (shape, dtype) in inputs.items()]
    with builder.function("main", variables):
        builder.emit_func_output(builder.emit(make(builder, *variables)))
    return relax.VirtualMachine(tvm.compile(builder.get(), "llvm"), tvm.cpu())


def test_kernels_are_listed_under_their_own_names_with_their_values():
    vm, runs = watch(machine())
    for _ in range(2):  # the first call learns the kernels, and the second is watched as it runs
        assert_array_equal(call_main(vm)[0], call_main(machine())[0])
        run = runs[-1]
        assert {each.node.name for each in run.executions} > {"matmul", "matmul_1", "sqrt", "relu", "relu_1"}
        assert_allclose(run.named("matmul")[0].value(), X @ WEIGHTS["wa"], rtol=1e-5)
        assert_allclose(run.named("output/1")[0].value(), expected(X), rtol=1e-5)
        assert not run.notices and not run.disagreement


def test_kernels_take_the_names_of_an_onnx_model_in_scope():
    model = onnx_model()
    vm, runs = watch(machine())
    call_main(vm)
    assert {each.name for each in runs[0].nodes()} == {each.name for each in model.graph.node} | {"left/matmul"}
    assert_allclose(runs[0].named("right_out")[0].value(), X @ WEIGHTS["wb"], rtol=1e-5)
    assert_array_equal(runs[0].graph.weights["wb"].value(), WEIGHTS["wb"])
    assert [tensor.name for tensor in runs[0].results] == ["scores_out", "join_out"]


def test_fused_kernels_take_the_name_of_their_last_node():
    collector = Collector()
    with create_decorator(None).install(Attachment(collector)):
        from_onnx(onnx_model(), {"x": list(X.shape)})
        call_main(machine("zero"))
    (run,) = collector.runs
    covered = [name for each in run.nodes() for name in each.attributes["onnx_nodes"]]
    assert sorted(covered) == sorted(each.name for each in onnx_model().graph.node)
    assert len(run.nodes()) < len(covered)
    assert_allclose(run.named("join_out")[0].value(), expected(X), rtol=1e-5)


def test_another_model_in_scope_lends_no_names():
    model = build([node("MatMul", "other", ["x", "wb"])], {"x": X}, WEIGHTS).proto
    vm, runs = watch(machine())
    call_main(vm)
    assert model.graph.node[0].name not in [each.name for each in runs[0].nodes()]


def test_why_names_the_kernel_that_made_the_nan():
    vm, runs = watch(machine(), Plan(Level.CHECK))
    call_main(vm)
    call_main(vm, -X)
    assert not runs[0].watched
    origin = find_fault(runs[1]).origins[0]
    assert origin.execution.node.op == "sqrt" and "negative" in origin.cause.text


@pytest.mark.parametrize(
    ("commands", "answer"),
    [
        (["break sqrt", "continue", "inject sqrt 3", "continue"], expected(X, root=3)),
        (["break softmax", "continue", "inject sqrt 3", "continue"], expected(X, root=3)),
        (["step", "inject x 1", "continue"], expected(np.ones_like(X))),
        (["step", "inject weight_2 0", "continue"], expected(X, wb=0 * WEIGHTS["wb"])),
        (["break softmax", "continue", "reverse_step", "inject sqrt 3", "delete 1", "continue"], expected(X, root=3)),
    ],
)
def test_injected_value_reaches_the_caller(commands, answer):
    vm = machine()
    result, records = debug(vm, commands, call_main)
    assert all(record["ok"] for record in records), records
    assert_allclose(result[1], answer, rtol=1e-5)
    assert_allclose(call_main(vm)[1], expected(X), rtol=1e-5)


def test_stateful_interface_is_watched_and_edited():
    def call(vm):
        vm.set_input("main", x=X)
        vm.invoke_stateful("main")
        return vm.get_outputs("main")

    result, _ = debug(machine(), ["break sqrt", "continue", "inject sqrt 3", "continue"], call)
    assert isinstance(result, tuple)
    assert_allclose(result[1].numpy(), expected(X, root=3), rtol=1e-5)


def test_inputs_set_before_wrapping_run_with_a_notice():
    plain = machine()
    plain.set_input("main", X)
    vm, runs = watch(plain)
    vm.invoke_stateful("main")
    assert_allclose(vm.get_outputs("main")[1].numpy(), expected(X), rtol=1e-5)
    assert "before the VM was wrapped" in runs[0].notices[0]


def test_users_instrument_hears_each_call_once():
    def symbols_heard(vm):
        heard = []
        vm.set_instrument(lambda function, symbol, before, *rest: heard.append((symbol, before)) or 0)
        call_main(vm)
        call_main(vm)
        return heard

    assert symbols_heard(watch(machine())[0]) == symbols_heard(machine())


def test_dropped_values_are_recomputed():
    vm = compiled(lambda builder, x: relax.op.exp(relax.op.negative(relax.op.abs(x))), x=((512,), "float32"))
    vm, runs = watch(vm, Plan(Level.VALUES, budget=0))
    vm["main"](tvm.runtime.tensor(np.linspace(-1, 1, 512, dtype=np.float32)))
    assert runs[0].named("abs")[0].cached_value is None
    assert_allclose(runs[0].named("abs")[0].value(), np.abs(np.linspace(-1, 1, 512)), atol=1e-6)


@pytest.mark.parametrize("stepping", [False, True])
def test_value_is_recomputed_while_the_call_is_under_way(stepping):
    class Reader(Collector):
        def node_finished(self, run, execution):
            self.first = run.tensors[0].value()

    def make(builder, x):
        return functools.reduce(lambda value, _: builder.emit(relax.op.negative(value)), range(6), x)

    reader, x = Reader(Plan(Level.VALUES, stepping, budget=0)), np.arange(512, dtype=np.float32)
    vm = create_decorator(None).decorate(compiled(make, x=((512,), "float32")), Attachment(reader))
    for _ in range(2):
        assert_array_equal(vm["main"](tvm.runtime.tensor(x)).numpy(), x)
        assert_array_equal(reader.first, -x)


def test_each_branch_is_seen_when_it_is_taken():
    def make(builder, flag, x):
        return relax.If(flag, relax.op.exp(x), relax.op.multiply(x, relax.const(floats([2, 3]))))

    vm, runs = watch(compiled(make, flag=((), "bool"), x=((2,), "float32")))
    for flag, op, answer in [(True, "exp", [np.e, np.e]), (False, "multiply", [2, 3])]:
        vm["main"](tvm.runtime.tensor(np.array(flag)), tvm.runtime.tensor(floats([1, 1])))
        assert [each.node.op for each in runs[-1].executions] == [op]
        assert_allclose(runs[-1].results[0].value(), answer, rtol=1e-6)


def test_bfloat16_tensors_are_read():
    vm, runs = watch(compiled(lambda builder, x: relax.op.astype(x, "bfloat16"), x=((2,), "float32")))
    vm["main"](tvm.runtime.tensor(floats([1, 257])))
    assert runs[0].tensors[0].value().astype(float).tolist() == [1, 256]


def test_kernel_that_writes_its_input_in_place_does_so_once():
    @tvm.register_global_func("tests.double_in_place", override=True)
    def double(tensor):
        tensor.copyfrom(tensor.numpy() * 2)

    def make(builder, x):
        builder.emit(relax.call_pure_packed("tests.double_in_place", x, ty_args=relax.TupleType([])))
        return relax.op.negative(x)

    vm, runs = watch(compiled(make, x=((2,), "float32")))
    x = tvm.runtime.tensor(floats([1, 2]))
    assert vm["main"](x).numpy().tolist() == [-2, -4] and x.numpy().tolist() == [2, 4]
    assert [tensor.value().tolist() for tensor in runs[0].tensors] == [[2, 4], [-2, -4]]
    assert "tests.double_in_place again" in runs[0].notices[0]


def test_wrong_shape_raises_as_it_does_unwrapped():
    vm, runs = watch(machine())
    with pytest.raises(Exception) as plain:
        call_main(machine(), X[:2])
    with pytest.raises(plain.type, match="param=x"):
        call_main(vm, X[:2])
    assert find_fault(runs[0]).origins[0].execution.node.op == "match_shape"


def test_profile_times_every_kernel():
    vm, runs = watch(machine(), Plan(Level.VALUES, profile=True))
    call_main(vm)
    profile = runs[0].profile
    assert [timing.nodes[0] for timing in profile.timings] == [each.node.name for each in runs[0].executions]
    assert 0 < sum(timing.duration_us for timing in profile.timings) <= profile.wall_us


def test_repro_shows_the_fault_without_tfdbg(tmp_path):
    vm, runs = watch(machine())
    call_main(vm, -X)
    reproduction = runs[0].runtime.export(runs[0], find_fault(runs[0]).origins[0].execution, tmp_path)
    assert reproduction.shows_fault, reproduction.outcome
    assert "tfdbg" not in (tmp_path / "repro.py").read_text()


def test_install_leaves_no_patch_and_reports_a_wrapped_machine_once():
    before, collector = dict(vars(relax.VirtualMachine)), Collector()
    decorator = create_decorator(None)
    with decorator.install(Attachment(collector)):
        call_main(decorator.decorate(machine(), Attachment(collector)))
    assert len(collector.runs) == 1
    assert dict(vars(relax.VirtualMachine)) == before


def test_private_importer_table_maps_tensor_names_to_expressions():
    from tvm.relax.frontend.onnx.onnx_frontend import ONNXGraphImporter

    importer = ONNXGraphImporter({}, "float32")
    importer.from_onnx(onnx_model().graph, 17)
    assert importer._nodes["root_out"].op.name == "relax.sqrt"


def test_private_argument_conversion_orders_keywords_and_makes_tensors():
    vm, converted = machine(), []
    vm._convert(vm._convert_func_named_args("main", (), x=X)[0], converted)
    assert_array_equal(converted[0].numpy(), X)


def test_unsupported_version_is_named(monkeypatch):
    monkeypatch.setattr(tvm, "__version__", "0.14.0")
    with pytest.raises(Unsupported, match=r"TVM 0\.27, and this is 0\.14\.0"):
        create_decorator(SimpleNamespace())


def test_an_instrument_from_before_wrap_is_kept_and_the_run_says_why_it_is_unwatched():
    def heard_through(wrap):
        heard, vm = [], machine()
        vm.set_instrument(lambda function, symbol, before, *rest: heard.append((symbol, before)) or 0)
        vm, runs = wrap(vm)
        for _ in range(2):
            assert_allclose(call_main(vm)[1], expected(X), rtol=1e-5)
        return heard, runs

    heard, runs = heard_through(watch)
    assert heard == heard_through(lambda vm: (vm, []))[0]
    assert all("set_instrument after wrap" in run.notices[0] for run in runs)
