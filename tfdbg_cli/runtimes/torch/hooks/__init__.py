"""The points at which torch calls us.

Start at `mode`, which sees every op, and asks `placement` for its node. `patches` reports what is not an op, such as an
optimizer's step or, to `modules`, a module's call. `later_backward` catches the backward pass of a wrapped call that
has already returned.
"""
