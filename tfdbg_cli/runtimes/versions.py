"""An adapter that relies on a framework's private names works with one series of its releases."""

from tfdbg_cli.core.errors import Unsupported


def require_series(framework: str, distribution: str, series: str, found: str) -> None:
    if not found.startswith(f"{series}."):
        raise Unsupported(
            f"tfdbg works with {framework} {series}, and this is {found}. "
            f"Install it with: pip install '{distribution}=={series}.*'"
        )
