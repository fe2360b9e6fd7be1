"""Replays a jitted call over its jaxpr.

Start at `call`. `program` turns the jaxpr into named instructions, `interpreter` runs them, and `batches` compiles
many of them together for speed.
"""
