"""Turns an answer's JSON into the workflow commands by which GitHub Actions annotates a line of a pull request."""

import os
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_MOST = 10  # GitHub shows no more errors than this for one step
_IN_MESSAGE = str.maketrans({"%": "%25", "\r": "%0D", "\n": "%0A"})
_IN_PROPERTY = _IN_MESSAGE | str.maketrans({":": "%3A", ",": "%2C"})


def annotations(answer: Mapping[str, Any], workspace: str) -> list[str]:
    return [_error(title, message, place, workspace) for title, message, place in _faults(answer)][:_MOST]


def _faults(answer: Mapping[str, Any]) -> Iterator[tuple[str, str, Mapping[str, Any]]]:
    """Each fault's title, message and place. `audit` has findings, `check` has origins, and `diff` has one origin."""
    for finding in answer.get("findings", ()):
        place: Mapping[str, Any] = next((place for place in finding["places"] if place["line"]), {})
        yield finding["rule"], f"{finding['message']}\nFix: {finding['fix']}", place
    origins = answer.get("origins") or [origin for origin in [answer.get("origin")] if origin]
    for origin in origins:
        where = origin["node"] or origin["tensor"]
        yield answer["verdict"] + (f" at {where}" if where else ""), origin["cause"], origin
    if not origins and answer["verdict"] in ("nonfinite", "error", "hang", "diverge"):
        yield answer["verdict"], "\n".join(answer["notes"]) or "tfdbg could not find its origin.", {}


def _error(title: str, message: str, place: Mapping[str, Any], workspace: str) -> str:
    properties = {"title": f"tfdbg: {title}"}
    if place.get("file") and place.get("line"):
        file, root = Path(os.path.realpath(place["file"])), os.path.realpath(workspace)
        # GitHub finds a file by its path from the repository's root.
        name = file.relative_to(root).as_posix() if file.is_relative_to(root) else place["file"]
        properties = {"file": name, "line": str(place["line"]), **properties}
    listed = ",".join(f"{key}={text.translate(_IN_PROPERTY)}" for key, text in properties.items())
    return f"::error {listed}::{message.translate(_IN_MESSAGE)}"
