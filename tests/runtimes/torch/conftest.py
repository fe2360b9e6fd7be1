import os

import pytest

torch = pytest.importorskip("torch")


@pytest.fixture(autouse=True)
def seeded_torch(request):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    if os.environ.get("TFDBG_TEST_AS_ACCELERATOR"):
        request.getfixturevalue("as_accelerator")


@pytest.fixture
def as_accelerator(monkeypatch):
    """Read the CPU's tensors as those of an accelerator are read. This tests our code, and no GPU."""
    from tfdbg_cli.runtimes.torch.capture import devices

    monkeypatch.setattr(devices, "is_on_accelerator", lambda native: not native.is_meta)
    return devices
