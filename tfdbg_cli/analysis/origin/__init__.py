"""Finds the op, weight or feed that made a NaN or an accidental Inf."""
