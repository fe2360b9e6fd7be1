from importlib.util import find_spec

import pytest

from tests.app.forking import ForkServer


@pytest.fixture(scope="session")
def forked():
    """Starts PyTorch programs quickly: `forked.python(...)` and `forked.tfdbg(...)`."""
    if not find_spec("torch"):
        pytest.skip("torch is not installed")
    server = ForkServer()
    yield server
    server.close()


@pytest.fixture(scope="session")
def forked_onnx():
    """The same for programs that use ONNX, which then find no other framework loaded."""
    server = ForkServer("onnx")
    yield server
    server.close()
