import pytest

from tfdbg_cli.runtimes.eager.builder import RunBuilder


@pytest.fixture(autouse=True)
def capture_never_gives_up(monkeypatch, request):
    """Capture hides its own bugs from the program, and so would hide them from these tests."""
    torch = pytest.importorskip("torch")
    torch.set_num_threads(1)
    torch.manual_seed(0)
    errors = []
    if "shielded" not in request.node.name:
        monkeypatch.setattr(RunBuilder, "give_up", lambda builder, error: errors.append(error))
    yield
    if errors:
        raise errors[0]
