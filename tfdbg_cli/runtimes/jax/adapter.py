"""The JAX adapter."""

import jax

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.adapter import GraphDecorator

SUPPORTED_VERSION = "0.10"


def create_decorator(options: object) -> GraphDecorator:
    found = jax.__version__
    if not found.startswith(f"{SUPPORTED_VERSION}."):
        raise Unsupported(
            f"tfdbg works with JAX {SUPPORTED_VERSION}, and this is {found}. "
            f"Install it with: pip install 'jax=={SUPPORTED_VERSION}.*'"
        )
    # Only now, since another version may lack the private names that this imports.
    from tfdbg_cli.runtimes.jax.decorator import JaxDecorator

    return JaxDecorator()
