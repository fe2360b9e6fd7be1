"""Audits the target of `assert_sound`: a script in a process of its own, or a callable in this one."""

import json
import os
import subprocess
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.catalog import all_rules
from tfdbg_cli.analysis.audit.ignoring import Ignored
from tfdbg_cli.analysis.audit.result import AuditJson
from tfdbg_cli.app.audit.auditor import Auditor
from tfdbg_cli.app.audit.limit import Limit
from tfdbg_cli.app.diff.sides import words_of
from tfdbg_cli.app.launcher.hooks import watching_all_runtimes
from tfdbg_cli.app.plugins import feeder_for, runtime_of
from tfdbg_cli.core.errors import BadArguments, BadInput

_OUTPUT_TAIL = 15  # lines of a failed script's output


def audit_target(target: Any, feed: Any, steps: int | None, ignore: Sequence[str]) -> AuditJson:
    if steps is not None and steps < 1:
        raise BadArguments(f"steps must be at least 1, not {steps}.")
    ignore = [ignore] if isinstance(ignore, str) else ignore
    if isinstance(target, str | os.PathLike):
        if feed is not None:
            raise BadArguments('A script takes no feed. Give its arguments with it, as in "train.py --epochs 1".')
        return _audit_script(os.fspath(target), steps, ignore)
    if not callable(target):
        raise BadArguments(f"A {type(target).__name__} cannot be audited. Give a script, a function or a model.")
    return _audit_call(target, feed, steps, ignore)


def _audit_script(target: str, steps: int | None, ignore: Sequence[str]) -> AuditJson:
    """Only a process of its own can be stopped without running the script's `finally` blocks."""
    options = [*(["--steps", str(steps)] if steps else []), *(f"--ignore={pattern}" for pattern in ignore)]
    command = [sys.executable, "-m", "tfdbg_cli", "audit", "--json", *options, *words_of(target)]
    done = subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, encoding="utf-8", errors="replace")
    if not done.stdout:
        raise BadInput("\n".join([f"{target} could not be audited:", *done.stderr.splitlines()[-_OUTPUT_TAIL:]]))
    sys.stderr.write(done.stderr)
    answer: AuditJson = json.loads(done.stdout)
    return answer


def _audit_call(target: Any, feed: Any, steps: int | None, ignore: Sequence[str]) -> AuditJson:
    rules, broken = all_rules()
    audit = Audit(rules.values(), Ignored(ignore, rules))
    audit.unseen += broken
    auditor = Auditor(audit, Limit(audit, steps))
    arguments = feed if isinstance(feed, Mapping | tuple | list) else [] if feed is None else [feed]
    with auditor.coverage.collecting(), watching_all_runtimes(auditor.attachment()):
        feeder_for(runtime_of(target)).call(target, target, arguments)
    auditor.note_coverage()
    return audit.conclude().to_json()
