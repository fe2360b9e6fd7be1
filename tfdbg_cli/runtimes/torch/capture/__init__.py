"""Turns each call of an op into an Execution, with the Tensors that it read and made.

Start at `executions`. It learns what an op reads and writes from `ops`, and finds the Tensor of each native through
`operands` and `storage`. `reader`, `values` and `devices` look at the numbers, and `arrivals` describes
data that no op wrote.
"""
