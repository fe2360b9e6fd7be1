"""Audits a program's text in this process, on any framework.

result = audit_text(PROGRAM)             # result.findings, result.notes, result.unseen
assert_finds(PROGRAM, "never-learns")    # that rule alone, at a line that is marked "# origin"
assert_quiet(PROGRAM)
"""

import atexit
import json
import tempfile
from functools import cache
from pathlib import Path
from textwrap import dedent

from tests.app.forking import ForkServer
from tests.app.ranks.jobs import Launched
from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.rules import built_in_rules
from tfdbg_cli.app.audit.auditor import Auditor
from tfdbg_cli.app.launcher.script import run_script


def audit_text(program, rules=None):
    """Runs the program to its end under all the built-in rules, or the given classes. A rule's crash is raised."""
    audit = Audit(built_in_rules() if rules is None else rules)
    with tempfile.TemporaryDirectory() as folder:
        script = Path(folder, "program.py")
        script.write_text(dedent(program))
        auditor = Auditor(audit)
        outcome = run_script(str(script), [], auditor.attachment())
        auditor.note_coverage()
        if outcome.exception:
            raise outcome.exception
        result = audit.conclude()
    for error in audit.crashes.values():
        raise error
    return result


@cache
def _fork_server():
    server = ForkServer()
    atexit.register(server.close)
    return server


def audit_ranks(program, ranks=2, options=()):
    """The JSON of `tfdbg audit`, started once for each rank as srun would."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "program.py").write_text(dedent(program))
        job = Launched(_fork_server(), Path(folder), ["audit", "--json", *options, "program.py"], ranks)
        try:
            status = job.wait()
        finally:
            job.kill()
        assert job.stdout, job.stderr
        answer = json.loads(job.stdout)
        assert (status == 0) == (answer["verdict"] == "healthy"), job.stderr
    return answer


def audit_json(program, ranks=1):
    return audit_text(program).to_json() if ranks == 1 else audit_ranks(program, ranks)


def origin_lines(program):
    return [number for number, line in enumerate(program.split("\n"), 1) if "# origin" in line]


def assert_finds(program, rule, rules=None):
    """Returns the one finding."""
    findings = audit_text(program, rules).findings
    assert [finding.rule for finding in findings] == [rule], findings
    assert findings[0].places[0].where["line"] in origin_lines(program), findings[0]
    return findings[0]


def assert_quiet(program, rules=None):
    """Returns the result, which may hold notes."""
    result = audit_text(program, rules)
    assert not result.findings, result.findings
    return result
