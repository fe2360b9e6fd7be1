"""`tfdbg audit SCRIPT`: finds the mistakes that spoil training and never make a NaN."""

from argparse import Namespace
from dataclasses import asdict

from tfdbg_cli.analysis.audit.audit import Audit
from tfdbg_cli.analysis.audit.rules import built_in_rules
from tfdbg_cli.app.audit.auditor import Auditor
from tfdbg_cli.app.cli.output import own_stdout
from tfdbg_cli.app.targets import run_target, unattended
from tfdbg_cli.service.json_output import dumps


def run(arguments: Namespace) -> int:
    audit = Audit(built_in_rules())
    with own_stdout(arguments.json) as stream:
        run_target(arguments, unattended(arguments, Auditor(audit)))
        result = audit.conclude()
        print(dumps(asdict(result)), file=stream)
    return int(bool(result.findings))
