"""Errors, names, stacks, registries and protos."""
