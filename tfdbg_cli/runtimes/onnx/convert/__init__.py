"""Makes float16 and int8 versions of a model, for `tfdbg precision`.

Start with `converter`. `preparing` puts the model in the form that `float16` and `int8` work on, and `graphs` has the
edits that they share. Large weights lie in the files of a `weights.Workspace`, so a trial model is only a small graph.
"""
