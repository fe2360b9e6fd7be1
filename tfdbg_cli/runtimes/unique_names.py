"""Names for nodes that a runtime leaves unnamed."""


class UniqueNames:
    def __init__(self) -> None:
        self._counts: dict[str, int] = {}

    def claim(self, name: str) -> str:
        """A name that has not been given out yet: `name` the first time, then `name_1`, and so on."""
        count = self._counts.get(name, 0)
        self._counts[name] = count + 1
        return self.claim(f"{name}_{count}") if count else name
