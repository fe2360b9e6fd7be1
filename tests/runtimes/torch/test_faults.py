"""One small program for each rule of what is a fault and who is blamed. `# origin` marks the answer."""

import pytest

from tests.runtimes.torch.programs import check, marked_line, write

MLP = """
model = nn.Sequential(nn.Linear(4, 8), nn.Tanh(), nn.Linear(8, 1))
optimizer = torch.optim.SGD(model.parameters(), lr=0.05)
"""


def program(*parts):
    from textwrap import dedent

    return "".join(map(dedent, parts))


# Each with the op, phase and run that are to blame.
FAULTS = {
    "a root that overflows when it is scaled": (
        """
        root = torch.full([3], 3e38).sqrt()
        print((root / 1e-18).max() > 0)
        print(root / 1e-20)  # origin
        """,
        ("aten.div", "forward", 1),
    ),
    "a NaN that torch's anomaly detection stops at": (
        """
        weight = torch.zeros(3, requires_grad=True)
        with torch.autograd.set_detect_anomaly(True):
            length = weight.pow(2).sum().sqrt()  # origin
            length.backward()
        """,
        ("SqrtBackward0", "backward", 1),
    ),
    "a NaN that ends the program in a distribution's checks": (
        """
        scale = (nn.Linear(3, 1)(torch.rand(4, 3)) - 9).sqrt()  # origin
        torch.distributions.Normal(0.0, scale)
        """,
        ("aten.sqrt", "forward", 1),
    ),
    "a hook that normalises a zero gradient": (
        """
        layer = nn.Linear(3, 3)
        layer.weight.register_hook(lambda gradient: gradient / gradient.norm())  # origin
        layer(torch.zeros(2, 3)).sum().backward()
        """,
        ("AccumulateGrad", "backward", 1),
    ),
    "sqrt at zero, in backward": (
        """
        z = nn.Linear(6, 4)(torch.randn(8, 6))
        distance = (z[:, None] - z[None]).pow(2).sum(-1)
        distance = distance.sqrt()  # origin
        distance.mean().backward()
        """,
        ("SqrtBackward0", "backward", 1),
    ),
    "a mask that empties a row": (
        """
        class Attention(nn.Module):
            def forward(self, x, hidden):
                scores = (x @ x.mT).masked_fill(hidden, float("-inf"))
                return torch.softmax(scores, -1) @ x  # origin
        future = torch.ones(5, 5, dtype=torch.bool).triu(1)
        first, second = Attention(), Attention()
        second(first(torch.randn(5, 3), future), future | (torch.arange(5) < 2))
        """,
        ("aten._softmax", "forward", 2),
    ),
    "a bad batch in a step that is skipped": (
        program(
            MLP,
            """
            for step in range(6):
                energy = torch.rand(16, 4) + 0.1
                if step == 3:
                    energy[7] = 0.0
                features = torch.log(energy)  # origin
                loss = model(features).pow(2).mean()
                if step == 1 or not loss.isfinite():
                    continue
                optimizer.zero_grad(); loss.backward(); optimizer.step()
            """,
        ),
        ("aten.log", "forward", 4),
    ),
    "running statistics that overflow while the output is finite": (
        """
        norm = nn.BatchNorm1d(2)
        norm(torch.randn(8, 2))
        norm(torch.randn(8, 2) * 1e30)  # origin
        """,
        ("aten.native_batch_norm", "forward", 2),
    ),
    "a buffer that is replaced, not written": (
        """
        class Tracker(nn.Linear):
            def forward(self, x):
                self.level = self.level + x.min().log()  # origin
                return super().forward(x)
        tracker = Tracker(2, 2)
        tracker.register_buffer("level", torch.zeros(()))
        for low in (1.0, 1.0, -1.0, 1.0):
            tracker(torch.full((2, 2), low))
        """,
        ("aten.log", "forward", 3),
    ),
    "a cache filled in an earlier run": (
        """
        class Delay(nn.Linear):
            waiting = torch.ones(3, 2)
            def forward(self, x):
                y = super().forward(self.waiting[0])
                self.waiting = torch.cat([self.waiting[1:], x.sqrt()])  # origin
                return y
        delay = Delay(2, 2)
        with torch.no_grad():
            for step in range(9):
                delay(torch.full((1, 2), -1.0 if step == 1 else 1.0))
        """,
        ("aten.sqrt", "forward", 2),
    ),
    "a write through a view": (
        """
        table = torch.rand(4, 3) + 1
        row = table[2]
        row.sub_(5)
        row.log_()  # origin
        print((table * 2).sum().item())
        """,
        ("aten.log_", "forward", 1),
    ),
    "a view that sees a later write to its base": (
        """
        table = torch.zeros(4, 3)
        column = table[:, 1]
        table /= table  # origin
        print(column.tolist())
        """,
        ("aten.div_", "forward", 1),
    ),
    "a write through a view, in backward": (
        """
        x = torch.zeros(3, 2, requires_grad=True)
        y = x * 1
        y[1].sqrt_()  # origin
        y.sum().backward()
        """,
        ("CopySlices", "backward", 1),
    ),
    "a NaN that where drops and the gradient keeps": (
        """
        x = torch.tensor([-1.0, 4.0], requires_grad=True)
        root = x.sqrt()  # origin
        torch.where(x > 0, root, 0).sum().backward()
        """,
        ("aten.sqrt", "forward", 1),
    ),
    "the harmless NaN comes first": (
        """
        x = torch.tensor([0.0, 1.0, 2.0])
        safe = torch.where(x > 0, x / x, 1.0)
        bad = torch.acos(safe * x)  # origin
        print(bad.numpy())
        """,
        ("aten.acos", "forward", 1),
    ),
    "an optimizer whose epsilon vanishes in float16": (
        """
        table = nn.Embedding(5, 2).half()
        optimizer = torch.optim.Adam(table.parameters())
        table(torch.tensor([1])).float().sum().backward()
        optimizer.step()  # origin
        """,
        ("aten.addcdiv_", "optimizer", 1),
    ),
    "one parameter of a foreach update": (
        """
        a, b = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([a, b], eps=0, foreach=True)
        (a + 0 * b).sum().backward()
        optimizer.step()  # origin
        """,
        ("aten._foreach_addcdiv_", "optimizer", 1),
    ),
    "an update written by hand": (
        """
        w = torch.ones(3, requires_grad=True)
        for step in range(5):
            x = torch.rand(3) * (step != 2)
            (w * x).sum().backward()
            with torch.no_grad():
                w -= 0.1 * w.grad / w.grad.norm()  # origin
                w.grad.zero_()
        """,
        ("aten.div", "optimizer", 3),
    ),
    "the second micro-batch of the third step": (
        program(
            MLP,
            """
            for batch in range(8):
                x = torch.randn(4, 4)
                scale = torch.tensor(float(batch != 5))
                loss = model(x).mean() / scale  # origin
                loss.backward()
                if batch % 2:
                    optimizer.step(); optimizer.zero_grad()
            """,
        ),
        ("aten.div", "forward", 3),
    ),
    "a custom Function's backward": (
        """
        class Root(torch.autograd.Function):
            @staticmethod
            def forward(context, x):
                context.save_for_backward(y := x.sqrt())
                return y
            @staticmethod
            def backward(context, gradient):
                return gradient / (2 * context.saved_tensors[0])
        x = torch.zeros(2, requires_grad=True)
        y = Root.apply(x * 2)  # origin
        y.sum().backward()
        """,
        ("RootBackward", "backward", 1),
    ),
    **{
        f"a checkpoint, reentrant {reentrant}": (
            f"""
            from torch.utils.checkpoint import checkpoint
            class Block(nn.Linear):
                def forward(self, x):
                    h = super().forward(x) * 0
                    return (h * h).sqrt()  # origin
            x = torch.randn(4, 3, requires_grad=True)
            checkpoint(Block(3, 3), x, use_reentrant={reentrant}).sum().backward()
            """,
            ("SqrtBackward0", "backward", 1),
        )
        for reentrant in (False, True)
    },
    "a gradient penalty": (
        program(
            MLP,
            """
            x = torch.randn(4, 4, requires_grad=True)
            (slope,) = torch.autograd.grad(model(x).sum() * 0, x, create_graph=True)
            penalty = slope.pow(2).sum(1).sqrt()  # origin
            penalty.mean().backward()
            """,
        ),
        ("SqrtBackward0", "backward", 1),
    ),
    "an overflow under autocast": (
        """
        layer = nn.Linear(2, 2)
        with torch.autocast("cpu", dtype=torch.float16):
            layer(torch.full((1, 2), 1e6))  # origin
        """,
        ("aten._to_copy", "forward", 1),
    ),
    "a forward NaN under a loss scaler": (
        program(
            MLP,
            """
            scaler = torch.amp.GradScaler("cpu")
            loss = (model(torch.randn(4, 4)) - 9).log().mean()  # origin
            scaler.scale(loss).backward(); scaler.step(optimizer); scaler.update()
            """,
        ),
        ("aten.log", "forward", 1),
    ),
    "a table computed in a constructor": (
        """
        class Model(nn.Linear):
            def __init__(self):
                super().__init__(3, 3)
                self.register_buffer("rates", 1 / torch.arange(3.0))  # origin
            def forward(self, x):
                return (super().forward(x) * self.rates).sin()
        Model()(torch.randn(2, 3))
        """,
        ("aten.reciprocal", "forward", 1),
    ),
    "a result that is only tested": (
        """
        x = torch.rand(3)
        y = (x - 2).log()  # origin
        print(bool(y.isfinite().all()), torch.isclose(y, x).any().item())
        """,
        ("aten.log", "forward", 1),
    ),
    "a result that nothing reads": ("y = torch.exp(torch.rand(3) + 100)  # origin", ("aten.exp", "forward", 1)),
    "a NaN that a distribution refuses": (
        """
        scale = (torch.rand(3) - 2).sqrt()  # origin
        try:
            torch.distributions.Normal(scale, 1.0)
        except ValueError:
            pass
        """,
        ("aten.sqrt", "forward", 1),
    ),
    "a closure": (
        """
        w = nn.Parameter(torch.tensor([0.5]))
        optimizer = torch.optim.LBFGS([w], lr=10)
        def closure():
            optimizer.zero_grad()
            loss = w.log().sum()  # origin
            loss.backward()
            return loss
        optimizer.step(closure)
        """,
        ("aten.log", "forward", 1),
    ),
    "a transform of torch.func": (
        """
        def norm(x):
            return x.pow(2).sum().sqrt()  # origin
        print(torch.func.vmap(torch.func.grad(norm))(torch.zeros(2, 3)))
        """,
        ("SqrtBackward0", "backward", 1),
    ),
}

ERRORS = {
    "inside a module": (
        """
        model = nn.Sequential(nn.Linear(4, 8), nn.Linear(7, 1))
        model(torch.randn(2, 4))  # origin
        """,
        ("aten.addmm", (2, 8)),
    ),
    "before any op is dispatched": (
        """
        a, b = torch.randn(2, 3), torch.randn(4, 5)
        torch.einsum("ij,jk->ik", a, b)  # origin
        """,
        ("aten.einsum", (2, 3)),
    ),
    "a method that checks its own arguments": (
        """
        a = torch.randn(2, 3)
        a.flatten(4)  # origin
        """,
        ("aten.flatten", (2, 3)),
    ),
    "after one that is caught": (
        """
        a = torch.randn(2, 3)
        try:
            a.view(5)
        except RuntimeError:
            F.embedding(torch.tensor([7]), a)  # origin
        """,
        ("aten.embedding", (2, 3)),
    ),
}

HEALTHY = {
    "a masked softmax": """
        scores = torch.randn(4, 4).masked_fill(torch.ones(4, 4).triu(1).bool(), float("-inf"))
        print(scores.softmax(-1), scores)
        """,
    "a mask written through a view, and the log of one": """
        mask = torch.zeros(3, 3)
        mask[:, 2] = -float("inf")
        other = torch.tensor([1.0, 1.0, 0.0]).log()
        print((torch.randn(3, 3) + mask + other).softmax(-1).sum().item())
        """,
    "a best loss that starts infinite": """
        best = torch.tensor(float("inf"))
        print(best.item())
        for _ in range(3):
            best = torch.minimum(best, torch.rand(()))
        """,
    "a NaN that is tested and then replaced": """
        ratio = torch.zeros(3) / torch.tensor([0.0, 1.0, 2.0])
        print(torch.where(ratio.isfinite(), ratio, 0), torch.nan_to_num(ratio), ratio[1:].sum().item())
        """,
    "a NaN that is overwritten": """
        ratio = torch.zeros(3) / torch.tensor([0.0, 1.0, 2.0])
        ratio[ratio.isnan()] = 0
        other = torch.zeros(2, 2) / torch.tensor([[0.0], [1.0]])
        other[0] = 1
        print(ratio, other)
        """,
    "missing data that is left out": """
        data = torch.from_numpy(np.array([1.0, np.nan, 3.0])).float()
        known = ~data.isnan()
        print(data[known].mean().item(), data.nanmean().item())
        """,
    "litter in memory from empty": """
        for _ in range(20):
            litter = torch.full((4, 64), float("nan")); del litter
            rows = torch.empty(4, 64)
            for row in range(3):
                rows[row] = row
            print(rows[:3].sum().item())
        """,
    "an error that is caught": """
        try:
            torch.ones(2) + torch.ones(3)
        except RuntimeError:
            pass
        """,
    "steps that GradScaler skips, with their norms logged": program(
        MLP,
        """
        scaler = torch.amp.GradScaler("cpu", init_scale=2.0**20)
        x = torch.randn(16, 4)
        for step in range(10):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = F.mse_loss(model(x), x.sum(1, keepdim=True) + 3)
            optimizer.zero_grad()
            scaler.scale(loss).backward()
            scaler.unscale_(optimizer)
            norm = nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            scaler.step(optimizer); scaler.update()
            print(norm.item())
        assert scaler.get_scale() < 2.0**20
        """,
    ),
    "steps that a scaler written by hand skips": program(
        MLP,
        """
        scale = 2.0**20
        for step in range(8):
            with torch.autocast("cpu", dtype=torch.float16):
                loss = (model(torch.randn(4, 4)).float() - 3).pow(2).mean()
            optimizer.zero_grad()
            (loss * scale).backward()
            if not all(p.grad.isfinite().all() for p in model.parameters()):
                scale /= 4
                continue
            for p in model.parameters():
                p.grad /= scale
            optimizer.step()
        assert scale < 2.0**20
        """,
    ),
    "gradients that are cleaned before the update": """
        w = nn.Parameter(torch.zeros(2))
        optimizer = torch.optim.SGD([w], lr=0.1)
        w.sqrt().sum().backward()
        w.grad.nan_to_num_(posinf=0)
        optimizer.step()
        """,
    "sparse, complex, quantised, nested, meta and lazy tensors": """
        table = nn.Embedding(5, 2, sparse=True)
        optimizer = torch.optim.SparseAdam(table.parameters())
        table(torch.tensor([1, 2])).sum().backward(); optimizer.step()
        print(torch.fft.fft(torch.randn(4)).conj().abs(), torch.randn(2).to(torch.float8_e4m3fn).float())
        torch.quantize_per_tensor(torch.randn(3), 0.1, 0, torch.qint8).dequantize()
        torch.nested.nested_tensor([torch.randn(2, 3), torch.randn(1, 3)], layout=torch.jagged).sin()
        nn.Linear(2, 2, device="meta")(torch.empty(1, 2, device="meta"))
        nn.LazyLinear(2)(torch.randn(1, 3))
        torch.add(torch.ones(2), 1, out=torch.empty(0)).resize_(1)
        """,
    "an export, a script and a vectorised Hessian": """
        model = nn.Sequential(nn.Linear(2, 2), nn.ReLU())
        torch.export.export(model, (torch.ones(1, 2),)).module()(torch.ones(1, 2))
        torch.jit.script(model)(torch.ones(1, 2))
        torch.autograd.functional.hessian(lambda x: (x**3).sum(), torch.ones(2), vectorize=True)
        """,
    "a transformer's fast path with padding": """
        layer = nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)
        encoder = nn.TransformerEncoder(layer, 2).eval()
        padding = torch.tensor([[False, False, True], [False, False, False]])
        with torch.inference_mode():
            print(encoder(torch.randn(2, 3, 8), src_key_padding_mask=padding))
            print(encoder(torch.randn(2, 3, 8), mask=nn.Transformer.generate_square_subsequent_mask(3)))
        """,
}


@pytest.mark.parametrize("case", FAULTS)
def test_fault_is_blamed_on_its_op_line_and_run(case, tmp_path):
    source, expected = FAULTS[case]
    path = write(tmp_path, source)
    _, finding = check(path)
    assert finding.verdict == "nonfinite"
    execution = finding.origins[0].execution
    assert (execution.node.op, execution.node.phase, execution.run_number) == expected
    assert execution.node.location().line == marked_line(path)


@pytest.mark.parametrize("case", ERRORS)
def test_uncaught_error_is_blamed_on_its_op_with_its_inputs(case, tmp_path):
    source, (op, shape) = ERRORS[case]
    path = write(tmp_path, source)
    _, finding = check(path)
    assert finding.verdict == "error"
    execution = finding.origins[0].execution
    assert (execution.node.op, execution.node.location().line) == (op, marked_line(path))
    assert execution.inputs[0].value().shape == shape


@pytest.mark.parametrize("case", HEALTHY)
def test_healthy_program_raises_no_alarm(case, tmp_path):
    _, finding = check(write(tmp_path, HEALTHY[case]))
    assert finding.verdict == "healthy", finding.notes


@pytest.mark.parametrize(
    ("spoil", "name", "reader"),
    [
        ("model[2].weight.data[0, 3] = float('nan')", "2.weight", "model/2/t"),
        ("x = torch.from_numpy(np.full((2, 4), np.nan, 'float32'))", "input", "model/0/addmm"),
        ("model(x); model[0].bias.detach().numpy()[1] = np.nan", "0.bias", "model/0/addmm"),
    ],
)
def test_stored_tensor_that_held_the_nan_is_named_with_its_first_reader(spoil, name, reader, tmp_path):
    _, finding = check(write(tmp_path, f"{MLP}x = torch.randn(2, 4)\n{spoil}\nmodel(x)"))
    origin = finding.origins[0]
    assert (origin.tensor.name, origin.execution.node.name) == (name, reader)


def test_litter_counts_once_it_is_read(tmp_path):
    source = """
        torch.use_deterministic_algorithms(True)  # which fills new memory with NaN
        try:
            rows = torch.empty(4, 2)
        finally:
            torch.use_deterministic_algorithms(False)
        rows[:3] = 1
        print(rows.sum().item())
        """
    assert check(write(tmp_path, source))[1].verdict == "nonfinite"


def test_program_error_outside_any_op_blames_none(tmp_path):
    _, finding = check(write(tmp_path, "x = torch.ones(2) * 2\n[x][3]"))
    assert (finding.verdict, list(finding.origins)) == ("error", [])


def test_a_saved_tensor_that_was_written_over_is_blamed_on_the_op_that_saved_it(tmp_path):
    if not hasattr(pytest.importorskip("torch")._C._autograd.SavedTensor, "unpack_hook"):
        pytest.skip("this torch does not say which saved tensors can be read")
    source = """
        hidden = nn.Linear(3, 3)(torch.ones(3)).tanh()
        gate = hidden.sigmoid()  # origin
        gate += 1
        (gate * hidden).sum().backward()
        """
    path = write(tmp_path, source)
    finding = check(path)[1]
    node = finding.origins[0].execution.node
    assert (finding.verdict, node.op, node.location().line) == ("error", "SigmoidBackward0", marked_line(path))


def test_a_number_that_a_healthy_run_used_on_a_mask_is_still_known_to_a_later_one(tmp_path):
    source = """
        class Model(nn.Linear):
            def forward(self, x, power):
                return x.pow(power) + (torch.tensor([0, -torch.inf]) * 2.5).softmax(0)
        model = Model(2, 2)
        model(torch.ones(2), 1)
        model(-torch.ones(2), 2.5)
        """
    assert "-1 ** 2.5" in check(write(tmp_path, source))[1].origins[0].cause.text
