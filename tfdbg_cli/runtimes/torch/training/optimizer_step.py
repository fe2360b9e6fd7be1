"""Knows whether a thread is inside an optimizer's `step`."""

import torch

from tfdbg_cli.runtimes.patching import Function
from tfdbg_cli.trace.raw_stack import RawStack, capture_stack


class OptimizerStep:
    """A closure that is passed to `step` runs the forward and backward passes, so its ops are not the optimizer's."""

    def __init__(self) -> None:
        self.optimizer: torch.optim.Optimizer | None = None
        self.stack: RawStack | None = None  # where its `step` was called
        self.in_closure = False

    @property
    def is_updating(self) -> bool:
        return self.optimizer is not None and not self.in_closure

    def begin(self, optimizer: torch.optim.Optimizer) -> None:
        self.optimizer, self.stack = optimizer, capture_stack()

    def end(self) -> None:
        self.optimizer = self.stack = None

    def as_closure(self, closure: Function) -> Function:
        def evaluate(*args: object, **kwargs: object) -> object:
            was_in_closure, self.in_closure = self.in_closure, True
            try:
                return closure(*args, **kwargs)
            finally:
                self.in_closure = was_in_closure

        return evaluate
