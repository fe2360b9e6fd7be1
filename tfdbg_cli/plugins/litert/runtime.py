"""What LiteRT supports. Its Python interface has no profiler."""

from tfdbg_cli.plugin import GRAPH_CAPABILITIES, Runtime

RUNTIME = Runtime("LiteRT", GRAPH_CAPABILITIES)
