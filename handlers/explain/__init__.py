"""The commands that explain a run: `why`, `diff`, `precision` and `repro`.

Each is in the file of its name; start with `why`. They only render what `tfdbg_cli.analysis` found. `diff_screen` draws
the summary of a comparison, and `diff_pair` draws two paired tensors side by side.
"""
