import gc
import os
import signal
import tempfile

import pytest

# Set before any framework loads: tests run side by side, and Keras must not look for another backend.
for name in ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS"):
    os.environ.setdefault(name, "1")
os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Compiling is most of what JAX's tests do. This changes how well each kernel is optimised, and not what is fused.
os.environ.setdefault("XLA_FLAGS", "--xla_backend_optimization_level=0 --xla_llvm_disable_expensive_passes=true")
os.environ.pop("GITHUB_ACTIONS", None)  # or the faults that tests plant would annotate a pull request


def pytest_configure(config):
    config.addinivalue_line("markers", "gives_up: the test makes capture give up on purpose")
    # A shell makes its background jobs ignore Ctrl-C. The programs that tests start and interrupt would inherit that.
    signal.signal(signal.SIGINT, signal.default_int_handler)
    # Keep the tests' jobs out of the person's own list. A socket's path must be short, which pytest's folders are not.
    sockets = tempfile.TemporaryDirectory(prefix="tfdbg-test-", dir="/tmp")
    config.add_cleanup(sockets.cleanup)
    os.environ["TFDBG_SOCKET_DIR"] = sockets.name


@pytest.fixture(autouse=True, scope="module")
def short_collections():
    """With every framework loaded, one full collection can take a minute. So what outlives a file is frozen."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def private_settings(tmp_path_factory, monkeypatch):
    """Keep the person's own config and history out of the tests, and the tests out of theirs."""
    home = tmp_path_factory.mktemp("settings")
    for name in ("XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_DATA_HOME"):
        monkeypatch.setenv(name, str(home))


@pytest.fixture(autouse=True)
def capture_never_gives_up(request):
    """Capture hides its own bugs from the program, and so would hide them from the tests. This raises them.

    A TfdbgError in a graph run is no bug: it is how an adapter declines what it does not support.
    """
    # Imported here so that numpy loads after the settings above.
    from tfdbg_cli.core.errors import TfdbgError
    from tfdbg_cli.runtimes.eager.builder import RunBuilder
    from tfdbg_cli.runtimes.graph.driver import GraphDriver

    errors = []

    def noting(give_up, expected=()):
        def note(self, error, *args, **kwargs):
            if not isinstance(error, expected):
                errors.append(error)
            give_up(self, error, *args, **kwargs)

        return note

    with pytest.MonkeyPatch.context() as patches:
        patches.setattr(RunBuilder, "give_up", noting(RunBuilder.give_up))
        patches.setattr(GraphDriver, "give_up", noting(GraphDriver.give_up, expected=TfdbgError))
        yield
    if errors and not request.node.get_closest_marker("gives_up"):
        raise errors[0]
