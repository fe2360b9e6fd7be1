"""Training scripts with a bad batch, run under the debugger or alone."""

import io
import json
import runpy

from tests.runtimes.torch.programs import write
from tfdbg_cli.app.launcher.script import run_script
from tfdbg_cli.app.session import Options, Session

BAD_STEP, BAD_ROW = 4, 5

_JOB = """
model = {model}
optimizer = {optimizer}
scaler = torch.amp.GradScaler("cpu", init_scale=256.0, growth_interval=2)
X, Y = torch.rand({steps}, {micro_batches}, 8, 4) + 0.5, torch.randn({steps}, {micro_batches}, 8, 1)
{damage}
losses = []
for step in range({steps}):
    if step + 1 in {passed_over}:
        continue
    for part in range({micro_batches}):
        x, y = X[step, part].log(), Y[step, part]
        loss = F.mse_loss(model(x), y)
        {backward}
    {update}
    losses.append(loss.item())
state = model.state_dict(), optimizer.state_dict(), scaler.state_dict()
torch.save((state, losses), __file__ + ".pt")
"""
DEFAULTS = {
    "model": "nn.Sequential(nn.Linear(4, 6), nn.BatchNorm1d(6), nn.Tanh(), nn.Linear(6, 1))",
    "optimizer": "torch.optim.AdamW(model.parameters(), 0.01)",
    "steps": 7,
    "micro_batches": 1,
    "damage": f"X[{BAD_STEP - 1}, 0, {BAD_ROW}, 2] = -1",
    "passed_over": (),
    "backward": "loss.backward()",
    "update": "optimizer.step(); optimizer.zero_grad()",
}
CLIP = "nn.utils.clip_grad_norm_(model.parameters(), 0.1)"
LOOPS = {
    "plain": {},
    "momentum, gradients zeroed": {
        "optimizer": "torch.optim.SGD(model.parameters(), 0.01, momentum=0.9, weight_decay=0.1)",
        "update": "optimizer.step(); optimizer.zero_grad(set_to_none=False)",
    },
    "clipping": {"update": f"{CLIP}; optimizer.step(); optimizer.zero_grad()"},
    "gradients read after the update": {"update": "optimizer.step(); model[0].bias.grad.norm(); optimizer.zero_grad()"},
    "accumulation": {"micro_batches": 3},
    "scaler": {
        "backward": "scaler.scale(loss).backward()",
        "update": "scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
    },
    "scaler, clipping, accumulation": {
        "micro_batches": 2,
        "backward": "scaler.scale(loss).backward()",
        "update": f"scaler.unscale_(optimizer); {CLIP}; scaler.step(optimizer); scaler.update(); optimizer.zero_grad()",
    },
    "by hand": {"update": "[w.data.sub_(0.01 * (w.grad + w.data)) for w in model.parameters()]; model.zero_grad()"},
}


def job(folder, **changes):
    return write(folder, _JOB.format(**DEFAULTS | changes))


def saved_by(path):
    import torch

    return torch.load(f"{path}.pt")


def alone(path):
    """What the script saves without tfdbg."""
    runpy.run_path(str(path))
    return saved_by(path)


def debugged(path, commands, stop="fault", light=True):
    """The JSON record of each command."""
    stream = io.StringIO()
    session = Session(Options(stop, commands=commands, json=True, stream=stream, light=light))
    try:
        assert run_script(str(path), [], session.attach()).exception is None
    finally:
        session.close()
    return [json.loads(line) for line in stream.getvalue().splitlines()][: len(commands)]


def succeeded(path, commands, **options):
    """The data of each command, all of which must have worked."""
    records = debugged(path, commands, **options)
    assert [record["ok"] for record in records] == [True] * len(commands), records
    return [record["data"] for record in records]


def assert_identical(found, expected):
    """Bit for bit, through nested containers."""
    import torch

    def comparable(nested):
        if isinstance(nested, dict):
            return {key: comparable(member) for key, member in nested.items()}
        if isinstance(nested, list | tuple):
            return [comparable(member) for member in nested]
        return nested.flatten().view(torch.uint8).tolist() if isinstance(nested, torch.Tensor) else nested

    assert comparable(found) == comparable(expected)
