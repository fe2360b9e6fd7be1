"""Write audit-rules.md from the rules' own entries: `python docs/make_audit_rules.py`."""

from pathlib import Path
from textwrap import dedent, fill

from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.analysis.audit.rules import built_in_rules

PAGE = Path(__file__).with_name("audit-rules.md")
HEAD = """\
# The rules of `tfdbg audit`

[audit.md](guides/audit.md) says how to run them. `help RULE` and `tfdbg audit --explain RULE` show the same text.
The tests audit both versions of the code. This page is made from the rules by `python docs/make_audit_rules.py`.

| Rule | Finds |
|---|---|"""


def entry(rule: type[Rule]) -> str:
    manual = rule.manual
    prose = [fill(" ".join(text.split()), 120, break_on_hyphens=False) for text in manual.explanation.split("\n\n")]
    wrong, right = (dedent(code).strip("\n") for code in (manual.wrong, manual.right))
    code = f"```py\n# Wrong\n{wrong}\n\n# Right\n{right}\n```"
    return "\n\n".join([f"## {rule.name}", manual.summary, *prose, code])


def page() -> str:
    rules = built_in_rules()
    table = "\n".join([HEAD, *(f"| [{rule.name}](#{rule.name}) | {rule.manual.summary} |" for rule in rules)])
    return "\n\n".join([table, *map(entry, rules)]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
