"""`tfdbg mcp`: serves a coding agent over standard input and output."""

from argparse import Namespace
from importlib.util import find_spec

from tfdbg_cli.core.errors import Unsupported


def run(arguments: Namespace) -> int:
    if find_spec("mcp") is None:
        raise Unsupported("tfdbg mcp needs the MCP SDK. In a checkout of tfdbg, run: pip install '.[mcp]'")
    from tfdbg_cli.app.mcp.tools import make_server

    make_server().run("stdio")
    return 0
