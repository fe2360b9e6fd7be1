"""Checks a step's batch, outputs, loss and gradients.

Start at `step`, which holds the open step's probes from `edges`. `sightings` decides which non-finite values are worth
a replay, and `ranks` lets the ranks of a sharded model agree on one.
"""
