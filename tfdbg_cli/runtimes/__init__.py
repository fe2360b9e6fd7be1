"""Adapters, each imported only when its runtime is used."""
