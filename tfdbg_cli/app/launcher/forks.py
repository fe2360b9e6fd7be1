"""How a forked child of a script leaves the command that launched its parent."""


class ChildEnded(BaseException):
    """A forked child has reached the script's end. It has nothing to report: its parent does that."""

    def __init__(self, status: int) -> None:
        self.status = status
