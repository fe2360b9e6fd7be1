"""Tells a Python script from other files. The command line asks before it has imported anything slow."""

from pathlib import Path


def is_script(file: str) -> bool:
    """By its suffix or, for a file without one, by its first line."""
    path = Path(file)
    if path.suffix or not path.is_file():
        return path.suffix.lower() in (".py", ".pyw")
    with path.open("rb") as stream:
        first_line = stream.readline(200)
    return first_line.startswith(b"#!") and b"python" in first_line
