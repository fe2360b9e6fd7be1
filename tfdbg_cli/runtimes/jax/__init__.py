"""JAX, transformed and eager."""
