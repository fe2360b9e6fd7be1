"""`dumps` is in the service."""

from tfdbg_cli.service.json_output import dumps

__all__ = ["dumps"]
