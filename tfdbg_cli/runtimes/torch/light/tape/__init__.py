"""Keeps a step's calls, so that `replay` can make them again.

Start at `tape`. `calls` classifies the calls, and `state` and `models` save what they began with.
"""
