"""Finds the op, weight or feed in which a NaN or an Inf began, and says why. The `why` command shows the result.

Start with `search.find_fault`. It has `walk` follow the non-finite elements of the results back through the trace. At
each tensor, `dependence` says which input elements they came from. Where they came from none, `intent` decides whether
the program wrote them on purpose, and `causes` explains the rest.
"""
