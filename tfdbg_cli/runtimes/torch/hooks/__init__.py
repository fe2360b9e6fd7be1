"""The points at which torch calls us.

Start at `mode`, which sees every op. `patches` reports what is not an op, such as a module call or an optimizer's
step, and `later_backward` catches the backward pass of a wrapped call that has already returned.
"""
