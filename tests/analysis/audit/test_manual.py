"""The code in each rule's entry in the manual does what the entry says."""

import re

import pytest

from tests.analysis.audit.auditing import audit_json
from tfdbg_cli.analysis.audit.rules import built_in_rules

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
