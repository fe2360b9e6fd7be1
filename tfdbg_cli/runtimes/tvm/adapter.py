"""The TVM adapter."""

import tvm

from tfdbg_cli.runtimes.adapter import RuntimeAdapter
from tfdbg_cli.runtimes.versions import require_series

SUPPORTED_VERSION = "0.27"


def create_decorator(options: object) -> RuntimeAdapter:
    require_series("TVM", "apache-tvm", SUPPORTED_VERSION, tvm.__version__)
    # Only now, since another version may lack the names that this imports.
    from tfdbg_cli.runtimes.tvm.decorator import TvmAdapter

    return TvmAdapter()
