"""Faults from the field in PyTorch: each is given the op that the user wrote, and a cause that is true."""

import math

import pytest

from tests.analysis.origin.support import checked

torch = pytest.importorskip("torch")
F, tensor = torch.nn.functional, torch.tensor
pytestmark = pytest.mark.filterwarnings("ignore")


def printed(function, *arguments, **options):
    return checked(lambda: function(*arguments).tolist(), **options)


def rms_norm(x):
    squares = x.pow(2)
    return x * torch.rsqrt(squares.mean(-1, keepdim=True) + 1e-6)


def clipped(x):
    x.grad = x.clone()
    torch.nn.utils.clip_grad_norm_([x], 1.0)
    return x.grad


SWALLOWING = {
    "rms norm": rms_norm,
    "layer norm": lambda x: (x - x.mean(-1, keepdim=True)) / (x.var(-1, keepdim=True) + 1e-5).sqrt(),
    "normalize": lambda x: x / (x * x).sum(-1, keepdim=True).sqrt().clamp_min(1e-6).expand_as(x),
    "reciprocal": lambda x: (x.square().sum(-1, keepdim=True) ** -0.5 * x) @ torch.ones(4, 2, dtype=x.dtype),
}


@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 1e20), (torch.float16, 600), (torch.bfloat16, 1e20)])
@pytest.mark.parametrize("name", SWALLOWING)
def test_an_overflow_that_zeroes_a_row_is_a_fault(name, dtype, large):
    x = tensor([[1, 2, -1, 0.5], [large, 1, 2, 3]], dtype=dtype)
    found = printed(SWALLOWING[name], x)
    assert (found["verdict"], found["code"]) == ("nonfinite", "swallowed_overflow")
    assert "in place of" in found["text"]
    assert printed(SWALLOWING[name], x[:1])["verdict"] == "healthy"


def test_a_swallowed_overflow_is_blamed_on_its_own_line_and_can_be_ignored():
    x = tensor([[1e20, 1]])
    found = printed(rms_norm, x)
    assert (found["op"], found["index"]) == ("aten.pow", [0, 0]) and "x.pow(2)" in found["source"]
    assert f"gives 0 in place of {math.sqrt(2):.4g}" in found["cause"]
    assert printed(rms_norm, x, ignore=["aten.pow"])["verdict"] == "healthy"


def with_fallback(x):
    squares = x.exp()
    unit = (x / 2).exp() / squares.sqrt()
    return x if squares.isinf().any() else unit


HARMLESS = {
    "sigmoid by hand": lambda x: 1 / (1 + x.exp()),
    "silu by hand": lambda x: -x / (1 + x.exp()),
    "gate": lambda x: x * x.exp().add(1).reciprocal(),
    "tanh by hand": lambda x: 1 - 2 / ((2 * x).exp() + 1),
    "saturated": lambda x: torch.sigmoid(x.exp()) + torch.tanh(x.exp()),
    "guarded softplus": lambda x: torch.where(x > 10, x, x.exp().log1p()),
    "clamped": lambda x: x.exp().clamp(max=1000),
    "mish": lambda x: x * x.exp().log1p().tanh(),
    "dropped": lambda x: torch.where(x > 10, 0, x.exp().rsqrt() * (x / 2).clamp(max=10).exp()),
    "mask": lambda x: torch.maximum(x + torch.finfo(x.dtype).min + torch.finfo(x.dtype).min, -x.abs()).softmax(-1),
    "tested": with_fallback,
}


@pytest.mark.parametrize(("dtype", "large"), [(torch.float32, 100), (torch.float16, 12)])
@pytest.mark.parametrize("name", HARMLESS)
def test_an_overflow_that_changes_no_result_is_harmless(name, dtype, large):
    for x in ([large, 1, -2], [large]):
        assert printed(HARMLESS[name], tensor(x, dtype=dtype))["verdict"] == "healthy"


def test_a_gradient_norm_that_overflows_zeroes_every_gradient():
    assert printed(clipped, tensor([1e20, 1.0]))["code"] == "swallowed_overflow"


def test_a_loss_scaler_with_clipping_raises_no_alarm():
    def train():
        torch.manual_seed(0)
        model = torch.nn.Sequential(torch.nn.Linear(4, 8), torch.nn.ReLU(), torch.nn.Linear(8, 1))
        optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
        for _ in range(6):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(model(torch.randn(16, 4)), torch.full((16, 1), 9.0))
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer)
            scaler.update()
        assert scaler.get_scale() < 65536

    assert checked(train)["verdict"] == "healthy"


@pytest.mark.parametrize(
    "lookup",
    [
        lambda index: F.embedding(index, torch.ones(8, 2)),
        lambda index: torch.ones(8).gather(0, index.long() + 1),
        lambda index: torch.ones(8)[index],
        lambda index: F.one_hot(index.long(), 8),
        lambda index: F.cross_entropy(torch.ones(2, 8), index.long()),
    ],
)
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_an_exception_is_followed_back_to_a_nan_that_was_cast_to_an_index(lookup, dtype):
    found = printed(lambda x: lookup(x.log1p().floor().to(dtype)), tensor([3.0, -40]))
    assert (found["verdict"], found["op"], found["code"]) == ("error", "aten.log1p", "out_of_domain")
    assert "casts the NaN to int" in found["cause"] and "raises" in found["cause"]


def test_an_exception_that_the_cast_nan_did_not_cause_stays_where_it_is():
    found = printed(lambda x: torch.ones(2)[x.log().long().clamp(0, 5)], tensor([300.0, -1]))
    assert (found["verdict"], found["code"]) == ("error", "exception")


@pytest.mark.parametrize(("dtype", "loud"), [(torch.int8, 12), (torch.int16, 200), (torch.int32, 50_000)])
def test_a_nan_is_followed_back_to_an_integer_that_wrapped_round(dtype, loud):
    found = printed(lambda x: (x * x).float().mean(1).sqrt(), tensor([[1, 2], [loud, loud]], dtype=dtype))
    assert (found["op"], found["code"], found["index"]) == ("aten.mul", "integer_wrap", [1, 0])
    assert f"{loud * loud} does not fit" in found["cause"] and "wrapped round" in found["text"]


def test_a_wrap_around_in_another_row_is_not_blamed():
    x = tensor([[300, 1], [1, 1]], dtype=torch.int16)
    found = printed(lambda x: ((x * x).float().mean(1) - 2).sqrt(), x)
    assert (found["op"], found["code"]) == ("aten.sqrt", "out_of_domain") and "wrap" not in found["cause"]


def test_a_hash_that_wraps_on_purpose_is_not_blamed():
    table = tensor([-1.0, -2, -3])
    found = printed(lambda ids: table[(ids * 1_000_003) % 3].sqrt(), tensor([5000, 7000], dtype=torch.int32))
    assert found["code"] == "out_of_domain" and "wrap" not in found["cause"]


def test_an_index_that_wrapped_round_is_blamed_for_the_exception():
    found = printed(lambda ids: F.embedding((ids + 100).long(), torch.ones(256, 2)), tensor([1, 90], dtype=torch.int8))
    assert (found["verdict"], found["op"], found["code"]) == ("error", "aten.add", "integer_wrap")


@pytest.mark.parametrize("as_lists", [False, True])
def test_ctc_says_which_sample_has_too_few_frames(as_lists):
    def train():
        scores = torch.zeros(4, 2, 5, requires_grad=True)
        labels, sizes = tensor([[1, 2, 3], [1, 1, 1]]), ([4, 4], [3, 3])
        arguments = (labels.flatten(), *sizes) if as_lists else (labels, *map(tensor, sizes))
        F.ctc_loss(scores.log_softmax(-1), *arguments).backward()

    found = checked(train)
    assert [origin["code"] for origin in found["origins"]] == ["no_alignment"]
    assert "sample 1: with 3 labels and 2 repeats it needs 5 frames, and has 4" in found["cause"]


def gradient_of(function):
    return lambda x: torch.autograd.grad((function(x.requires_grad_()) * torch.rand(2, 2)).sum(), x)[0]


ONES, EYE = [[1.0, 1], [1, 1]], [[1.0, 0], [0, 1]]


@pytest.mark.parametrize(
    ("function", "operand", "code", "words"),
    [
        (torch.logdet, ONES, "singular_matrix", "its rank is 1, not 2"),
        (torch.logdet, [[0.0, 1], [1, 0]], "out_of_domain", "negative determinant"),
        (lambda x: torch.linalg.inv_ex(x)[0], [EYE, ONES], "singular_matrix", "matrix [1] of the batch"),
        (lambda x: torch.linalg.solve_triangular(x - 1, x, upper=True), EYE, "singular_matrix", "diagonal is 0"),
        (gradient_of(lambda x: torch.linalg.eigh(x)[1]), EYE, "repeated_eigenvalues", "repeated eigenvalue, 1"),
        (gradient_of(lambda x: torch.linalg.svd(x)[0]), EYE, "repeated_eigenvalues", "repeated singular value"),
        (lambda x: F.cross_entropy(x, tensor([7, 7]), ignore_index=7), EYE, "empty_reduction", "labels are 7"),
        (lambda x: F.cross_entropy(x, tensor([0, 0]), tensor([0.0, 1])), EYE, "empty_reduction", "weight is 0"),
        (lambda x: F.cross_entropy(x, tensor([0, 2])), EYE, "exception", "there are 2 classes"),
        (lambda x: (x * (x > 5)).sum() / (x > 5).sum(), EYE, "zero_over_zero", "not masked or ignored"),
        (lambda x: x[:1].std(0), EYE, "empty_reduction", "a single element"),
        (lambda x: torch.xlogy(x, -x), ONES, "out_of_domain", "log of a negative number"),
        (lambda x: F.batch_norm(x, x[0], -x[1]), ONES, "invalid_variance", "as low as -1"),
        (lambda x: F.mse_loss(x * 1e25, x), ONES, "overflow", "1e+50 is beyond"),
        (lambda x: torch.lgamma(-2 * x), ONES, "unexplained_inf", "the cause is not known"),
        (lambda x: torch.acosh(x / 2), ONES, "unexplained_nan", "the cause is not known"),
    ],
)
def test_the_op_that_the_user_wrote_is_explained(function, operand, code, words):
    found = printed(function, tensor(operand))
    assert found["code"] == code and words in found["cause"]


@pytest.mark.parametrize(
    ("name", "options"), [("SGD", {}), ("Adam", {}), ("AdamW", {"foreach": True}), ("AdamW", {"fused": True})]
)
def test_a_learning_rate_that_is_nan_is_named(name, options):
    def train():
        model = torch.nn.Linear(2, 2)
        optimizer = getattr(torch.optim, name)(model.parameters(), 0.1, **options)
        for rate in (0.1, math.nan):
            optimizer.param_groups[0]["lr"] = rate
            model(torch.ones(2)).sum().backward()
            optimizer.step()

    found = checked(train)
    assert [origin["code"] for origin in found["origins"]] == ["nonfinite_learning_rate"]
    assert "the learning rate is NaN" in found["text"] and "optimizer.step()" in found["source"]


def test_optimizer_state_from_a_checkpoint_is_named_with_the_cast_that_may_have_spoiled_it(tmp_path):
    def train(model, optimizer):
        loss = (model(torch.ones(2)) * 1e6).sum()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        return loss.item()

    def program():
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            train(model, optimizer)
        saved = optimizer.state_dict()
        saved["state"] = {i: {key: value.half() for key, value in state.items()} for i, state in saved["state"].items()}
        torch.save(saved, tmp_path / "adam.pt")
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.Adam(model.parameters())
        optimizer.load_state_dict(torch.load(tmp_path / "adam.pt"))
        train(model, optimizer)

    found = checked(program)
    assert found["code"] == "nonfinite_checkpoint" and "state.0.exp_avg" in found["cause"]
    assert found["harmless"] == [] and "may be the one that was saved" in found["text"]


@pytest.mark.parametrize(
    "call",
    [
        lambda: torch.linalg.cholesky(torch.ones(2, 3)),
        lambda: torch.linalg.inv(torch.ones(2, 2, dtype=torch.int64)),
        lambda: F.ctc_loss(torch.zeros(4, 2, 5), tensor([1, 2]), tensor([4, 4]), tensor([3, 3])),
        lambda: F.nll_loss(torch.zeros(2, 3), tensor([0.5, 1])),
    ],
)
def test_a_routine_that_is_given_operands_of_the_wrong_form_is_reported_in_its_own_words(call):
    found = checked(call)
    assert (found["verdict"], found["code"]) == ("error", "exception") and "Error" in found["cause"]
