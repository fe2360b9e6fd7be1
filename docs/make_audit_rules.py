"""Writes reference/audit-rules.md from the rules' own entries: `python -m docs.make_audit_rules`."""

from pathlib import Path
from textwrap import dedent, fill

from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.analysis.audit.rules import built_in_rules

PAGE = Path(__file__).parent / "reference/audit-rules.md"
HEAD = """\
# The rules of `tfdbg audit`

[The guide](../guides/audit.md) says how to run them, and `help RULE` shows the same text. The tests audit both
versions of the code. `python -m docs.make_audit_rules` writes this page."""


def entry(rule: type[Rule]) -> str:
    manual = rule.manual
    prose = [fill(" ".join(text.split()), 120, break_on_hyphens=False) for text in manual.explanation.split("\n\n")]
    wrong, right = (dedent(code).strip("\n") for code in (manual.wrong, manual.right))
    code = f"```py\n# Wrong\n{wrong}\n\n# Right\n{right}\n```"
    return "\n\n".join([f"## {rule.name}", manual.summary, *prose, code])


def page() -> str:
    return "\n\n".join([HEAD, *map(entry, built_in_rules())]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
