"""Finds the op, weight or feed in which a NaN or an Inf began, and says why. The `why` command shows the result.

Start with `search.find_fault`. It has `walk` follow the non-finite elements of the results back through the trace. At
each tensor, `dependence` says which input elements they came from. Where they came from none, `intent` decides whether
the program wrote them on purpose, and `causes` explains the rest.

`causes` has help from `stored` for data that no op computed, from `losses` and from `matrices`. Three searches go where
there is no NaN to follow: `integers` finds a wrap-around or a NaN that was cast to an index, `swallowed` finds an
overflow that became a wrong finite number, and `unreproduced` deals with a replay that lacks the real run's NaN. The
first two use `exact`, which computes ops again in float64, and all use `lineage` to look back along the data flow.
"""
