"""The screen that compares one profile's times with another's."""

from tfdbg_cli.analysis.profile.costs import Metric
from tfdbg_cli.analysis.profile.report import Change, Report, changes
from tfdbg_cli.analysis.profile.views import ROOT
from tfdbg_cli.handlers.profile.text import duration
from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.shell.lazy_lines import chain_lines
from tfdbg_cli.shell.output import Output, Screen
from tfdbg_cli.shell.text import RichLine, Span, Style


def comparison_screen(before: Report, after: Report, label: str, screen: Screen) -> Output:
    found = changes(before, after)
    old, new = (float(report.total[ROOT, Metric.MICROS]) for report in (before, after))

    def change(row: Change) -> Span:
        gap = row.after_us - row.before_us
        return Span(("+" if gap > 0 else "") + duration(gap), Style.ERROR if gap > 0 else Style.GOOD)

    columns: list[Column[Change]] = [
        Column("name", lambda row: row.name, min_width=20, narrow=lambda row, width: shortened(row.name, width)),
        Column("change", change, right=True),
        Column("before", lambda row: duration(row.before_us) if row.before_us else "-", right=True),
        Column("now", lambda row: duration(row.after_us) if row.after_us else "-", right=True),
    ]
    title = RichLine(Span(f"Self times against {label}: {duration(old)} before, {duration(new)} now", Style.TITLE))
    data = [{"name": row.name, "before_us": row.before_us, "after_us": row.after_us} for row in found]
    return Output(chain_lines([title], table(found, columns, screen)), data)
