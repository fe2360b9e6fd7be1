import pytest
from tvm.runtime.vm import VirtualMachine

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.tvm.adapter import create_decorator


def test_a_missing_private_name_is_reported_on_load(monkeypatch):
    monkeypatch.delattr(VirtualMachine, "_convert")
    with pytest.raises(Unsupported, match=r"VirtualMachine\._convert,"):
        create_decorator(None)
