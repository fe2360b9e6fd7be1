"""Recordings: runs written to a folder, to be opened later without the program. See docs/reference/recording-format.md.

To write, start with `recorder` (behind `tfdbg record`) or `saving` (the `save` command). Both use `writer`, which asks
`evidence` what a fault's explanation needs and `value_files` what fits the budget. `health_files` keeps the
health figures of every step, and `rank_info` says which rank this process is. `state_files` stores a
`rank_state`: where a rank is, and what it waits for.

To read, start with `opening`. It makes a `reader` for each rank, lists their runs through `runs`, and joins their
collectives through `ranks`. `ending` says how the job ended. `tfdbg_v1` reads the dumps of TensorFlow's own debugger.

`watcher` carries out DebugTensorWatches: it applies their `debug_ops`, and publishes the outputs through `states`.
`format` holds the file format itself.
"""
