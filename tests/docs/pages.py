"""Reads the code and the links out of the manual's pages, and compares an excerpt with a real screen."""

import re
from math import isclose
from pathlib import Path

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
PROMPT = "tfdbg> "

_BLOCK = re.compile(r"^ *```(\w*)\n(.*?)^ *```$", re.MULTILINE | re.DOTALL)
_SPAN = re.compile(r"``(.+?)``|`([^`]+)`")
_NUMBER = re.compile(r"-?\d[\d,]*(?:\.\d+)?(?:e[-+]?\d+)?")
_WORD = re.compile(rf"\.\.\.|\[[\d,]*\]|{_NUMBER.pattern}|[^\W\d][\w/]*|[✓✗]")
_DURATION = re.compile(r"[\d.]+(?: [mu]?s\b|x as \w+)")
_CHART_ROW = re.compile(r"\s*(?:[\d.e%-]+ )?[│┤][\s•─▲▼NI_▁-█]*$")


def blocks(page, *languages):
    return [text for language, text in _BLOCK.findall(page.read_text("utf-8")) if language in languages]


def prose(page):
    return _BLOCK.sub("", page.read_text("utf-8"))


def spans(page):
    """Inline code, on one line and with a table's escapes undone."""
    return [" ".join((double or single).replace(r"\|", "|").split()) for double, single in _SPAN.findall(prose(page))]


def links(page):
    return re.findall(r"\]\(([^)\s]+)\)", _SPAN.sub("code", prose(page)))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def missing_from(output, excerpt):
    """The first part of an excerpt that the output lacks, or None.

    An excerpt's lines must come in order, and `...` stands for anything. Spacing, punctuation and charts are not
    compared, since they follow the screen's size, and nor are durations. Numbers may be a little out, as rounding
    differs between CPUs.
    """
    words, position = _words(output), 0
    for part in (part for line in excerpt for part in line.split("...")):
        wanted = _words(part)
        starts = range(position, len(words) - len(wanted) + 1)
        start = next((at for at in starts if all(map(_alike, wanted, words[at : at + len(wanted)]))), None)
        if start is None:
            return part
        position = start + len(wanted)
    return None


def _words(text):
    lines = _DURATION.sub("", text).splitlines()
    return [word for line in lines if not _CHART_ROW.match(line) for word in _WORD.findall(line)]


def _alike(shown, found):
    if _NUMBER.fullmatch(shown) and _NUMBER.fullmatch(found):
        return isclose(float(shown.replace(",", "")), float(found.replace(",", "")), rel_tol=0.1, abs_tol=0.05)
    return shown == found
