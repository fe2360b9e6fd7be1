"""Decides whether two runs compute the same results and, if they do not, names the node where they diverge.

The *subject* is the run that is searched for the fault, and the *reference* is the run that it is compared with. In
variable names, `ours` and `mine` belong to the subject, and `theirs` and `others` to the reference.

Start with `search.compare`, which returns a `comparison.Comparison`. It works in four stages:

1. `pairing` pairs the feeds and the results. For each tensor between them it asks `partners`, which weighs the evidence
   with help from `similarity` and `weights`.
2. `metrics` measures the error of each `pair`, and `tolerance` says how much of it rounding explains.
3. `regions` cuts both runs at the pairs, and splits each pair's error into what was added there and what was inherited.
   `blame` ranks the regions by their effect on the results.
4. `culprits` picks the node to blame in a region, and says what differs. `training` finds a gradient or an update
   that one side lacks, which no pair can show.
"""
