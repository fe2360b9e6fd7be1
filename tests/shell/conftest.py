import pytest

from tests.shell.toy import toy_shell


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """The toy shell, with a home and a working folder of its own."""
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "config"))
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "state"))
    monkeypatch.chdir(tmp_path)
    return toy_shell()
