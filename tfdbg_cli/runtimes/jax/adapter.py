"""Loads the JAX adapter, if the installed JAX is a version that it knows."""

import jax

from tfdbg_cli.runtimes.adapter import RuntimeAdapter
from tfdbg_cli.runtimes.versions import require_series

SUPPORTED_VERSIONS = ("0.6", "0.7", "0.8", "0.9", "0.10")


def create_decorator(options: object) -> RuntimeAdapter:
    require_series("JAX", "jax", jax.__version__, *SUPPORTED_VERSIONS)
    # Imported after the check, because another version may lack the private names that the adapter uses.
    from tfdbg_cli.runtimes.jax.wrappers import JaxAdapter

    return JaxAdapter()
