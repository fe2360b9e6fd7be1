"""Keeps a loop of one jitted training step on `jit`'s fast path, in a light job that nobody is going to edit.

Any other call leaves that path so that we hear of it first, at a cost in Python for each of its arrays.
Here `internals` has `jit` itself run the copy that also returns the health figures, and call us afterwards. `steps`
checks those calls, and reports them.
"""
