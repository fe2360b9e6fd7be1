"""Decides when to try a fast path again, for a program that may never suit it."""

_LONGEST_WAIT = 256  # runs


class Backoff:
    """Waits twice as long after each failure in a row, since a fast path that fails costs more than none."""

    def __init__(self) -> None:
        self._wait = self._runs_to_wait = 0

    def allows_try(self) -> bool:
        """Ask once in each run."""
        if self._runs_to_wait:
            self._runs_to_wait -= 1
            return False
        return True

    def tried(self, paid_off: bool) -> None:
        self._runs_to_wait = self._wait = 0 if paid_off else min(2 * self._wait + 1, _LONGEST_WAIT)
