"""The TVM adapter."""

import tvm

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import GraphDecorator

SUPPORTED_VERSION = "0.27"


def create_decorator(options: object) -> GraphDecorator:
    if not tvm.__version__.startswith(f"{SUPPORTED_VERSION}."):
        raise Unsupported(
            f"tfdbg works with TVM {SUPPORTED_VERSION}, and this is {tvm.__version__}. "
            f"Install it with: pip install 'apache-tvm=={SUPPORTED_VERSION}.*'"
        )
    # Only now, since another version may lack the names that this imports.
    from tfdbg_cli.runtimes.tvm.decorator import TvmDecorator

    return TvmDecorator()
