"""`tfdbg attach [PID|DIR]`: the prompt, on a job that is running."""

import sys
import time
from argparse import Namespace
from dataclasses import asdict

from tfdbg_cli.app.attach.finding import find_job
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.handlers.render.table import Column, table
from tfdbg_cli.service import jobs
from tfdbg_cli.service.connection import NoAnswer
from tfdbg_cli.service.jobs import Job
from tfdbg_cli.service.json_output import dumps
from tfdbg_cli.service.remote import RemoteClient
from tfdbg_cli.shell.text import RichLine
from tfdbg_cli.ui.batch import Batch
from tfdbg_cli.ui.choose import open_frontend
from tfdbg_cli.ui.plain import print_lines, screen_of


def run(arguments: Namespace) -> int:
    if arguments.job is None:
        if arguments.commands or arguments.rank is not None:
            raise BadArguments("Say which job: tfdbg attach PID. (tfdbg attach alone lists them)")
        _print_jobs(arguments.json)
        return 0
    job = find_job(arguments.job, arguments.rank)
    frontend = open_frontend(arguments.ui, arguments.commands, arguments.json)
    has_person = not isinstance(frontend, Batch)
    try:
        client = RemoteClient(job, frontend.progress, confirms_exit=has_person)
    except NoAnswer as error:
        if job.board is None:
            raise
        frontend.notify(f"{error} Only its last known state can be shown.")
        return _print_last_known(job.board, job.started, arguments)
    try:
        frontend.interact(client)
        while client.wait_for_stop(pause_on_ctrl_c=has_person):
            frontend.interact(client)
    finally:
        client.connection.close()
        frontend.close()
    if client.has_job_ended:
        frontend.notify("The job has ended.")
    elif client.has_detached and has_person:
        frontend.notify(f"Detached from {client.job.name}, which goes on.")
    return 2 if frontend.failed else 0


def _print_last_known(board: str, since: float, arguments: Namespace) -> int:
    """Answer `ranks` from the states that the job's processes have posted, which needs none of them to run."""
    from tfdbg_cli.app.ranks.board import Board, by_rank
    from tfdbg_cli.handlers.ranks.commands import ranks_page

    page = ranks_page(by_rank(Board(board, since).states()), screen_of(sys.stdout))
    text = "\n".join(line.text for line in page.lines)
    record = {"command": "ranks", "ok": True, "text": text, "data": page.data}
    print_lines([RichLine(dumps(record))] if arguments.json else page.lines, sys.stdout)
    return 0 if arguments.commands == ["ranks"] else 2


def _print_jobs(as_json: bool) -> None:
    running = jobs.running_jobs()
    columns: list[Column[Job]] = [
        Column("PID", lambda job: str(job.pid), right=True),
        Column("rank", lambda job: "" if job.rank is None else str(job.rank), right=True),
        Column("started", lambda job: time.strftime("%b %d %H:%M", time.localtime(job.started))),
        Column("command", lambda job: job.command, min_width=20),
        Column("folder", lambda job: job.recording or job.directory, min_width=12),
    ]
    if as_json:
        lines = [RichLine(dumps(asdict(job))) for job in running]
    elif running:
        lines = list(table(running, columns, screen_of(sys.stdout)))
    else:
        lines = [RichLine("No job of yours is running under tfdbg on this machine.")]
    print_lines(lines, sys.stdout)
