"""Audits runs that are already over: those that the debugger has kept, or those of a recording."""

import linecache
from collections.abc import Sequence

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.catalog import all_rules
from tfdbg_cli.analysis.audit.ignoring import Ignored
from tfdbg_cli.analysis.audit.result import Result, Seen
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.trace.run import Run

_NO_RUN = Unseen("any run", "No finished run was watched op by op, so the rules had nothing to read.", cut_short=True)
_UNTRACED = Unseen("runs that were not traced", "Some kept runs were not watched op by op, and were left out.")
_FEWER_VALUES = "Only the kept runs and their kept values were read. tfdbg audit SCRIPT sees more."


def audit_kept_runs(runs: Sequence[Run], ignore: Sequence[str] = ()) -> Result:
    rules, broken = all_rules()
    recorded: dict[str, Sequence[str]] = {}
    ignored = Ignored(ignore, rules, lambda file: recorded.get(file) or linecache.getlines(file))
    audits: dict[int, Audit] = {}
    unseen = list(broken)
    for run in runs:
        if not (run.finished and run.executions):
            unseen.append(_UNTRACED)
            continue
        rank = run.rank or 0
        if rank not in audits:
            audits[rank] = Audit(rules.values(), ignored)
        audits[rank].study(run)
        recorded |= run.sources
    if not audits:
        return Result(Seen(), unseen=[_NO_RUN])
    rank = min(audits)
    first = audits.pop(rank)
    first.unseen += unseen
    first.remarks.append(_FEWER_VALUES)
    return first.conclude({other: audit.report for other, audit in audits.items()}, rank)
