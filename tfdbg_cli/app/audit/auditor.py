"""The observer behind `tfdbg audit`."""

import itertools

from tfdbg_cli.analysis.audit.audit import PLAN, Audit
from tfdbg_cli.trace.control import Plan
from tfdbg_cli.trace.model import Execution
from tfdbg_cli.trace.run import Run


class Auditor:
    def __init__(self, audit: Audit) -> None:
        self.audit = audit
        self._numbers = itertools.count(1)

    def run_starting(self, run: Run) -> Plan:
        run.number = next(self._numbers)
        self.audit.run_starting(run)
        return PLAN

    def node_finished(self, run: Run, execution: Execution) -> None:
        self.audit.node_finished(run, execution)

    def run_finished(self, run: Run) -> None:
        self.audit.run_finished(run)
