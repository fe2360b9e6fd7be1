"""Loads the TVM adapter, if the installed TVM is a version that it knows."""

import tvm

from tfdbg_cli.runtimes.adapter import RuntimeAdapter
from tfdbg_cli.runtimes.versions import require_series

SUPPORTED_VERSION = "0.27"


def create_decorator(options: object) -> RuntimeAdapter:
    require_series("TVM", "apache-tvm", tvm.__version__, SUPPORTED_VERSION)
    # Imported after the check, because another version may lack the names that the adapter uses.
    from tfdbg_cli.runtimes.tvm import internals
    from tfdbg_cli.runtimes.tvm.wrappers import TvmAdapter

    internals.check()
    return TvmAdapter()
