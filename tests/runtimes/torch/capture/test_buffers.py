"""A large buffer costs what its touched rows cost, and a NaN in it is still found."""

import pytest

from tests.runtimes.torch.programs import check, marked_line, runs_of, write
from tfdbg_cli.trace.control import Level, Plan

LOOP = """
layer, buffer = nn.Linear(8, 1), torch.zeros(100_000, 8)
optimizer = torch.optim.SGD(layer.parameters(), 0.1)
for step in range(8):
    row = (torch.rand(8) - 2 * (step == {bad_step})).sqrt()  # origin
    {put}
    loss = layer({take}).mean()
    optimizer.zero_grad(); loss.backward(); optimizer.step()
"""
WAYS = [
    {"put": "buffer[step] = row", "take": "buffer[torch.tensor([0, max(step - 2, 0)])]"},
    {"put": "buffer[torch.tensor([step])] = row", "take": "buffer[: max(step - 1, 1)]"},
    {"put": "buffer.index_copy_(0, torch.tensor([step]), row[None])", "take": "buffer.view(-1, 2, 8)[step // 3]"},
]


@pytest.mark.parametrize("level", [Level.CHECK, Level.VALUES])
@pytest.mark.parametrize("way", WAYS)
def test_later_steps_never_read_all_of_it(way, level, tmp_path, monkeypatch):
    from tfdbg_cli.runtimes.torch.capture.reader import TorchReader

    reads = []

    def counting(read):
        return lambda reader, native: reads.append(native.numel()) or read(reader, native)

    for name in ("finite", "measure", "copy"):
        monkeypatch.setattr(TorchReader, name, counting(getattr(TorchReader, name)))
    assert len(runs_of(write(tmp_path, LOOP.format(bad_step=-1, **way)), Plan(level))) == 8
    assert max(reads[len(reads) // 2 :]) < 100


@pytest.mark.parametrize("way", WAYS)
def test_a_nan_that_is_put_in_it_is_followed_from_a_later_step(way, tmp_path):
    path = write(tmp_path, LOOP.format(bad_step=4, **way))
    execution = check(path)[1].origins[0].execution
    assert (execution.node.location().line, execution.step) == (marked_line(path), 5)


def test_a_nan_that_was_written_unseen_is_blamed_on_the_buffer(tmp_path):
    way = {**WAYS[0], "put": "buffer[step] = row; buffer.numpy()[3] = np.nan if step == 4 else 0"}
    source = LOOP.format(bad_step=-1, **way).replace("buffer.numpy()[3]", "view[3]").replace("4 else", "5 else")
    source = source.replace("optimizer =", "view = buffer.numpy()\noptimizer =")
    assert check(write(tmp_path, source))[1].origins[0].tensor.name == "buffer"
