"""Audits the programs of `mutations/probes.py` with only the rules that replay a step."""

import pytest

from tests.analysis.audit.auditing import audit_text
from tests.analysis.audit.mutations.planting import fair_lines
from tests.analysis.audit.mutations.probes import PROGRAMS
from tfdbg_cli.analysis.audit.rules import future_leak, label_shift, samples_mix

RULES = [label_shift.RULE, future_leak.RULE, samples_mix.RULE]


def plants(rule):
    """Every plant of a rule, but only the first on JAX, where each takes seconds to compile."""
    found = [(program, mutation) for program in PROGRAMS for mutation in program.mutations if mutation.rule == rule]
    on_jax = [plant for plant in found if plant[0].framework == "jax"]
    chosen = [plant for plant in found if plant not in on_jax[1:]]
    return [pytest.param(*plant, id=f"{plant[0].name}: {plant[1].new.partition('  #')[0]}") for plant in chosen]


def finding_of(program, mutation):
    """The one finding, which must be of the planted rule and at a fair line."""
    pytest.importorskip(program.framework)
    if "transformers" in program.text:
        pytest.importorskip("transformers")
    source = program.source(0, mutation)
    result = audit_text(source, RULES)
    assert ([finding.rule for finding in result.findings], result.unseen) == ([mutation.rule], [])
    assert result.findings[0].places[0].where["line"] in fair_lines(source, mutation)
    return result.findings[0]


def planted(name, rule):
    """The program of that name, and its first plant of the rule."""
    program = next(program for program in PROGRAMS if program.name == name)
    return program, next(mutation for mutation in program.mutations if mutation.rule == rule)
