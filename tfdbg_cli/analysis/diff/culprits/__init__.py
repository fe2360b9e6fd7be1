"""Picks the node to blame in a region, and says how it differs from the other side. Start with `causes`."""
