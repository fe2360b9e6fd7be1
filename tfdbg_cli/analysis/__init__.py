"""Works out answers from traces. Nothing here prints, or knows a runtime or the name of any of its ops.

Start with `findings`, which has the shape of an answer, and `detectors`, which decides whether a run is faulty.

- `origin`: where a NaN, an Inf or an exception began.
- `diff`: where two runs diverge.
- `precision`: what a narrower dtype would do to a run.
- `history`: one tensor's statistics over many runs.
- `profile`: where time and memory went.
"""
