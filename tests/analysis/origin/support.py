"""Runs a function as `tfdbg check` runs a script, within the test's own process."""

import linecache
from contextlib import suppress

from tfdbg_cli.app.checker import Checker, FaultFound
from tfdbg_cli.app.wrap import watching_all_runtimes
from tfdbg_cli.handlers.explain.why import finding_lines
from tfdbg_cli.runtimes.adapter import Attachment
from tfdbg_cli.shell.output import Screen


def checked(program, **options):
    """The finding as JSON, with its screen as `text`, and the origin's source line as `source`."""
    checker, uncaught = Checker(**options), None
    try:
        with suppress(FaultFound), watching_all_runtimes(Attachment(checker)):
            program()
    except Exception as error:
        uncaught = error
    run, finding = checker.conclusion(uncaught)
    assert run, finding.notes
    found = finding.to_json()
    origin = found["origin"] or {}
    source = linecache.getline(origin["file"], origin["line"]) if origin.get("file") else ""
    text = " ".join(" ".join(line.text for line in finding_lines(finding, run, Screen(100, 40, False))).split())
    return {**found, **origin, "source": source, "text": text}
