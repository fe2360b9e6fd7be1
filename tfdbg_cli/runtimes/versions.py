"""An adapter that relies on a framework's private names works with only some series of its releases."""

from tfdbg_cli.core.errors import Unsupported


def require_series(framework: str, distribution: str, found: str, *series: str) -> None:
    """`series` are those that the adapter knows, such as "0.10", oldest first."""
    if not found.startswith(tuple(f"{known}." for known in series)):
        known = series[0] if len(series) == 1 else f"{series[0]} to {series[-1]}"
        raise Unsupported(
            f"tfdbg works with {framework} {known}, and this is {found}. "
            f"Install it with: pip install '{distribution}=={series[-1]}.*'"
        )
