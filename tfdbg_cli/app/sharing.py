"""Passes an answer on beyond the terminal: as the page of `--report`, and as annotations in GitHub Actions."""

import os
import sys
from argparse import Namespace
from collections.abc import Mapping
from typing import Any, TextIO

from tfdbg_cli.app.annotations import annotations
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.core.streams import print_to_stderr
from tfdbg_cli.handlers.report.file import ReportFile
from tfdbg_cli.shell.text import RichLine, escape_controls
from tfdbg_cli.trace.health import HealthLog
from tfdbg_cli.ui.plain import print_lines


class Sharing:
    """Make it before the program runs. `form` is "check", "diff" or "audit"."""

    def __init__(self, form: str, arguments: Namespace, stream: TextIO) -> None:
        if arguments.report is None and (arguments.no_values or arguments.no_source):
            raise BadArguments("--no-values and --no-source say what a report leaves out. Add --report FILE.html.")
        self._file = ReportFile(arguments.report) if arguments.report else None
        self._arguments, self._form = arguments, form
        self._annotations = stream if not arguments.json else sys.stderr  # GitHub reads both
        self._annotates = os.environ.get("GITHUB_ACTIONS") == "true"
        self._workspace = os.environ.get("GITHUB_WORKSPACE", os.getcwd())

    @property
    def wants_report(self) -> bool:
        return self._file is not None

    @property
    def is_wanted(self) -> bool:
        return self.wants_report or self._annotates

    def page_of(self, verdict: str, subject: object, health: HealthLog | None = None) -> str | None:
        """The report, if one is wanted. `subject` is what `pieces_of` takes."""
        if not self.wants_report:
            return None
        from tfdbg_cli.handlers.report import html
        from tfdbg_cli.handlers.report.disclosure import Disclosure

        arguments = self._arguments
        disclosure = Disclosure(not arguments.no_values, not arguments.no_source)
        targets = [arguments.first, arguments.second] if self._form == "diff" else [arguments.target]
        title = " ".join(filter(None, [self._form, *(targets if disclosure.is_whole else ())]))
        return html.page(verdict, title, subject, disclosure, health)

    def share(self, answer: Mapping[str, Any], subject: object, health: HealthLog | None = None) -> None:
        """Call after printing the answer, which is given as its JSON."""
        self.share_page(answer, self.page_of(answer["verdict"], subject, health))

    def share_page(self, answer: Mapping[str, Any], page: str | None) -> None:
        """As `share`, for a page that another rank has made."""
        if self._annotates:
            print_lines([RichLine(line) for line in annotations(answer, self._workspace)], self._annotations)
        if self._file and page:
            self._file.write(page)
            print_to_stderr(escape_controls(f"tfdbg: wrote the report to {self._arguments.report}"))
