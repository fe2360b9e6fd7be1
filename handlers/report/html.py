"""Fills the templates. Jinja escapes every value, so names and source lines stay text."""

import base64
import hashlib
from functools import cache
from importlib.resources import files

from jinja2 import Environment, PackageLoader, StrictUndefined

from tfdbg_cli.handlers.report.charts import Curves, health_charts
from tfdbg_cli.handlers.report.disclosure import Disclosure
from tfdbg_cli.handlers.report.pieces import short_name
from tfdbg_cli.handlers.report.subjects import pieces_of

_PACKAGE = "tfdbg_cli.handlers.report"
_ROWS_IN_PAGE = 1000  # with the limit on names' lengths, this keeps a page under 2 MB
_ROWS_IN_NOTEBOOK = 20  # a notebook runs no script of ours, so a longer table could not be sorted


def page(verdict: str, title: str, subject: object, disclosure: Disclosure, health: Curves | None = None) -> str:
    """A whole page. Its security policy lets it fetch nothing, and run no script but its own."""
    pieces = pieces_of(subject, disclosure, _ROWS_IN_PAGE)
    pieces += [*(health_charts(health) if health else ()), *disclosure.statement()]
    script = files(_PACKAGE).joinpath("templates/sort.js").read_text(encoding="utf-8")
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    template = _templates().get_template("page.html")
    return template.render(verdict=verdict, title=short_name(title), pieces=pieces, script=script, digest=digest)


def fragment(subject: object) -> str | None:
    """The same pieces for a notebook. None if the subject has none."""
    pieces = pieces_of(subject, Disclosure(), _ROWS_IN_NOTEBOOK)
    return _templates().get_template("fragment.html").render(verdict=None, pieces=pieces) if pieces else None


@cache
def _templates() -> Environment:
    templates = Environment(
        loader=PackageLoader(_PACKAGE), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    templates.filters["kind"] = lambda piece: type(piece).__name__
    return templates
