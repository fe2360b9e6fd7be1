"""Says what a narrower dtype would do to a model, and searches for the smallest mix of dtypes that is accurate enough.

Start with `risks` and `layers`, which judge one float32 run, and which the `precision` command shows. `sensitivity`
ranks nodes by them, `search` tries conversions in that order, and `verification` tests the result on held-out inputs.
"""
