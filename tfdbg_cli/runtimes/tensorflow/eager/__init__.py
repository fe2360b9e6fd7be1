"""Traces eager ops as they run. They cannot be run again, so each is checked at once.

Start at `tracer`, which receives one thread's ops from the hooks and divides them into runs. `ops` turns an op into an
Execution, `inlining` shows the inside of a `tf.function` that a step calls, and `results` says which tensors count.
"""
