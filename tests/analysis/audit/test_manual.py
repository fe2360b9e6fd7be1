"""The code in each rule's entry in the manual does what the entry says."""

import re
import runpy
from pathlib import Path

import pytest

from tests.analysis.audit.auditing import audit_json
from tfdbg_cli.analysis.audit.rules import built_in_rules
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.dispatcher import Shell
from tfdbg_cli.shell.output import Screen
from tfdbg_cli.trace.run import Capability, Run, Runtime

every_rule = pytest.mark.parametrize("rule", built_in_rules(), ids=lambda rule: rule.name)


def rules_found(manual, shown):
    program = manual.program(shown)
    for framework in ("torch", "jax", "tensorflow", "keras", "optax"):
        if re.search(rf"\b{framework}\b", program):
            pytest.importorskip(framework)
    answer = audit_json(program, manual.ranks)
    assert answer["verdict"] != "unchecked", answer
    return [finding["rule"] for finding in answer["findings"]]


@every_rule
def test_the_wrong_code_breaks_this_rule_and_no_other(rule):
    assert rules_found(rule.manual, rule.manual.wrong) == [rule.name]


@every_rule
def test_the_right_code_is_quiet(rule):
    assert rules_found(rule.manual, rule.manual.right) == []


def test_the_page_of_rules_is_up_to_date():
    maker = runpy.run_path(str(Path(__file__).parents[3] / "docs/make_audit_rules.py"))
    assert maker["PAGE"].read_text("utf-8") == maker["page"](), "run: python -m docs.make_audit_rules"


@every_rule
def test_help_shows_the_entry(rule):
    run = Run(Runtime("test", Capability.NONE))
    page = Shell(Debugger.of_runs([run], run), all_commands()).execute(f"help {rule.name}", Screen(80, 24, False))
    shown = " ".join(" ".join(line.text for line in page.lines).split())
    for part in (rule.manual.summary, rule.manual.wrong, rule.manual.right):
        assert " ".join(part.split()) in shown
