"""What the frame does with the rules' reports, whatever the rules are."""

import json
from dataclasses import asdict

import pytest

from tests.analysis.audit.auditing import audit_text
from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.findings import Place
from tfdbg_cli.analysis.audit.ignoring import Ignored, rules_ignored_by_line
from tfdbg_cli.analysis.audit.result import RankReport
from tfdbg_cli.analysis.audit.rule import Rule
from tfdbg_cli.trace.run import Capability, Run, Runtime
from tfdbg_cli.trace.source import Frame


def reporting(name, *stacks, explains=(), subjects=(), is_note=False):
    """A rule that reports once for each stack of line numbers."""

    def conclude(self):
        for stack in stacks:
            place = Place.at([Frame("/project/src/train.py", line) for line in stack])
            (self.note if is_note else self.report)("Wrong.", "Seen.", "Mend it.", [place], subjects)

    return type("Reporting", (Rule,), {"name": name, "explains": explains, "conclude": conclude})


def audited(*rules, ignore=(), source=""):
    audit = Audit(rules, Ignored(ignore, [rule.name for rule in rules], lambda file: source.split("\n")))
    audit.study(Run(Runtime("test", Capability.NONE)))
    return audit


def found(audit, others=None):
    return [(finding.rule, finding.places[0].where["line"]) for finding in audit.conclude(others).findings]


def test_a_cause_is_reported_without_its_symptoms():
    cause = reporting("cause", [3], explains=["symptom", "weights"], subjects=["fc.weight"])
    rules = cause, reporting("symptom", [3], [9]), reporting("weights", [5], subjects=["fc.weight"])
    assert found(audited(*rules)) == [("cause", 3), ("symptom", 9)]
    assert found(audited(*rules, ignore=["cause"])) == [("symptom", 9)]


def test_a_note_does_not_fail_and_hides_nothing():
    likely = reporting("likely", [3], explains=["sure"], is_note=True)
    answer = audited(likely).conclude().to_json()
    assert answer["verdict"] == "healthy"
    assert answer["notes"][-1] == "Possibly likely at train.py:3: Wrong. Seen. Mend it."
    assert found(audited(likely, reporting("sure", [3]))) == [("sure", 3)]


@pytest.mark.parametrize("method", ["__init__", "run_starting", "run_finished", "conclude", "for_other_ranks"])
def test_a_rule_that_raises_is_unseen_and_the_others_go_on(method):
    crashing = type("Crashing", (Rule,), {"name": "crashing", method: lambda *_: 1 / 0})
    answer = audited(crashing, reporting("sound", [3])).conclude().to_json()
    assert (answer["verdict"], answer["unseen"]) == ("faulty", ["crashing"])
    assert "ZeroDivisionError" in answer["notes"][-1]


@pytest.mark.parametrize(
    ("pattern", "is_ignored"),
    [
        ("rule", True),
        ("train.py:3", True),
        ("src/train.py:3", True),
        ("/project/src/train.py:3", True),
        ("train.py:20", True),
        ("train.py:30", False),
        ("rain.py:3", False),
        ("other/train.py:3", False),
    ],
)
def test_what_a_pattern_ignores(pattern, is_ignored):
    assert found(audited(reporting("rule", [20, 3]), ignore=[pattern])) == ([] if is_ignored else [("rule", 3)])


def test_ignoring_one_caller_leaves_the_other():
    rule = reporting("rule", [20, 3], [30, 3], [40, 3])
    assert found(audited(rule, ignore=["train.py:20"])) == [("rule", 3)]


def test_a_comment_ignores_only_the_rules_that_it_names():
    audit = audited(reporting("one", [1]), reporting("two", [1]), source="x = 1  # tfdbg: ignore[one]")
    assert found(audit) == [("two", 1)]
    assert [finding.rule for finding in audit.conclude().ignored] == ["one"]


def test_a_comment_covers_its_whole_statement_and_a_string_is_no_comment():
    lines = ["f(", "  1)  # tfdbg: ignore[a, b]", "s = '# tfdbg: ignore[c]'", "# tfdbg: ignore[d]", "g()", "h()"]
    assert rules_ignored_by_line(lines) == {1: {"a", "b"}, 2: {"a", "b"}, 4: {"d"}, 5: {"d"}}


def test_the_ranks_findings_are_merged_and_their_facts_compared():
    class Comparing(Rule):
        name = "comparing"

        def for_other_ranks(self):
            return [1.5]

        def compare_ranks(self, shared):
            assert shared == {0: [1.5], 1: [1.5]}
            self.report("Equal.", "", "", [Place.at([Frame("train.py", 7)])])

    sent = json.dumps(asdict(audited(reporting("rule", [3], [4]), Comparing).report))
    others = {1: RankReport.from_fields(json.loads(sent))}
    assert sorted(found(audited(reporting("rule", [3]), Comparing), others)) == [
        ("comparing", 7),
        ("rule", 3),
        ("rule", 4),
    ]


def test_a_run_whose_ops_cannot_be_seen_is_not_passed_as_healthy():
    pytest.importorskip("jax")
    program = """
        import jax, numpy as np
        from jax.experimental import io_callback
        read = lambda: io_callback(lambda: np.float32(1), jax.ShapeDtypeStruct((), "float32"))
        jax.jit(lambda x: x * read())(np.ones(3, "float32"))
    """
    answer = audit_text(program).to_json()
    assert (answer["verdict"], answer["unseen"]) == ("unchecked", ["the ops of some runs"])
