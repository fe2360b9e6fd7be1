"""The file that a report goes to."""

from pathlib import Path

from tfdbg_cli.core.errors import BadArguments, writing

_SUFFIXES = (".html", ".htm")


class ReportFile:
    """Made before the work, so that a bad path is refused at once, and a program's `chdir` does not move it."""

    def __init__(self, path: Path) -> None:
        self.path = path.expanduser().absolute()
        if self.path.is_dir():
            raise BadArguments(f"{path} is a folder. Give the report a file's name, such as {path / 'report.html'}.")
        # Someone who forgets the file's name gives their model or script in its place.
        if self.path.is_file() and path.suffix.lower() not in _SUFFIXES:
            raise BadArguments(f"The report would overwrite {path}, which is not an .html file. Give it another name.")
        with writing(path):
            self.path.parent.mkdir(parents=True, exist_ok=True)

    def write(self, page: str) -> None:
        with writing(self.path):
            self.path.write_text(page, encoding="utf-8")
