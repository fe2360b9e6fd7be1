from typing import Any


def is_dump(folder: Any, names: Any) -> bool:
    return False


DumpedRuns: Any = None
