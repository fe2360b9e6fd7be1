"""Lets a script's forked child exit without running the rest of the tfdbg command."""


class ChildEnded(BaseException):
    """A forked child has reached the script's end. Only its parent prints a report."""

    def __init__(self, status: int) -> None:
        self.status = status
