"""The tools. Each one's docstring is what an agent reads of it."""

import asyncio
import os
from collections.abc import AsyncIterator, Sequence
from contextlib import asynccontextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import version
from inspect import getdoc
from typing import Any

from mcp.server import MCPServer
from mcp.server.mcpserver.exceptions import ToolError

from tfdbg_cli.app.mcp.bounds import bounded
from tfdbg_cli.app.mcp.children import Child
from tfdbg_cli.core.errors import TfdbgError
from tfdbg_cli.service.jobs import running_jobs

Answer = dict[str, Any]

_INSTRUCTIONS = (
    "tfdbg debugs tensor programs: PyTorch, JAX, TensorFlow, ONNX Runtime and TVM. Use check for a NaN, an Inf or a "
    "crash, audit for a model that trains badly, and diff for two programs that should agree. Then look closer with "
    "command. The verdict 'unchecked' does not mean healthy."
)
_MAX_OPEN = 8


def make_server() -> MCPServer:
    prompts = Prompts()

    @asynccontextmanager
    async def lifespan(server: MCPServer) -> AsyncIterator[None]:
        try:
            yield
        finally:
            prompts.close_all()

    server = MCPServer(
        "tfdbg", instructions=_INSTRUCTIONS, version=version("tfdbg-cli"), log_level="WARNING", lifespan=lifespan
    )
    for tool in (check, audit, diff, prompts.command, jobs):
        server.add_tool(tool, description=getdoc(tool))
    return server


async def check(target: str, args: Sequence[str] = (), options: Sequence[str] = (), timeout: float = 600) -> Answer:
    """Run a script or a model, or open a recording, and find where its first NaN, Inf or exception was born.

    Returns the verdict, the op, its source line and the cause. `args` follow the target: a script's own arguments, or
    for a model ["--feed", "x.npy"]. `options` are tfdbg's flags, such as ["--light"]. `timeout` counts seconds.
    """
    return await _verdict(["check", "--json", *options, _as_path(target), *args], timeout)


async def audit(target: str, args: Sequence[str] = (), options: Sequence[str] = (), timeout: float = 600) -> Answer:
    """Run a training script for a few steps, and find the mistakes that spoil training without making a NaN.

    Returns the verdict and findings, each with a fix and the places to edit, best first. `args` are the script's own
    arguments. `options` are tfdbg's flags, such as ["--steps", "20"]. `timeout` counts seconds.
    """
    return await _verdict(["audit", "--json", *options, _as_path(target), *args], timeout)


async def diff(a: str, b: str | None = None, options: Sequence[str] = (), timeout: float = 600) -> Answer:
    """Find the first op at which two programs part. Each is a model, a recording, or a script with its arguments.

    With no `b`, model `a` is compared with itself unoptimised. `options` are tfdbg's flags, such as ["--compiled"],
    ["--feed", "x.npy"] or ["--rtol", "1e-3"]. `timeout` counts seconds.
    """
    return await _verdict(["diff", "--json", *options, _as_path(a), *([_as_path(b)] if b else [])], timeout)


def jobs() -> Answer:
    """List this user's jobs that are running under tfdbg on this machine. Give one's pid to `command` as its target."""
    try:
        return bounded({"jobs": [asdict(job) for job in running_jobs()]})
    except TfdbgError as error:
        raise ToolError(str(error)) from None


async def _verdict(words: list[str], timeout: float) -> Answer:
    child = await Child.start(words)
    try:
        async with asyncio.timeout(timeout):
            answer = await child.next_answer()
        status = await child.exit_status()
    except TimeoutError:
        raise ToolError(f"No verdict came in {timeout:g} s, so the program was ended.\n{child.take_output()}") from None
    except TfdbgError as error:
        raise ToolError(str(error)) from None
    finally:
        child.kill()
    if answer is None:
        raise ToolError(f"There is no verdict. The exit status was {status}.\n{child.take_output()}")
    return bounded(answer | {"exit_status": status, "program_output": child.take_output()})


@dataclass
class _Prompt:
    child: Child
    opened_with: list[str]
    awaited: str | None = None  # the command whose answer has not come yet
    lock: asyncio.Lock = field(default_factory=asyncio.Lock)


class Prompts:
    """The targets that are open. Each is the batch front end in a child process, with commands on its input."""

    def __init__(self) -> None:
        self._open: dict[str, _Prompt] = {}
        self._opening = asyncio.Lock()

    async def command(
        self,
        target: str | int,
        command: str,
        args: Sequence[str] = (),
        options: Sequence[str] = (),
        timeout: float = 60,
    ) -> Answer:
        """Send one debugger command to a model, a script, a recording's folder, or a running job's pid.

        The first call opens the target, with `args` and `options` as for `check`, and it stays open for later calls. A
        model or a script starts before its first run, so send `run` first. Then try `why`, `list_tensors`,
        `print_tensor NAME`, `break OP`, `step`, `health`, or `help`. Returns "ok", "text" and "data".

        If the answer takes over `timeout` seconds, "pending" is true; send an empty command to wait again. `detach`
        closes the target: a job goes on as before, and a model or a script is ended. `exit` ends a job too.
        """
        target, command = str(target), command.strip()
        if len(command.splitlines()) > 1 or command.startswith("#"):
            raise ToolError("Send one command at a time, on one line.")
        if command == "detach":
            self._close(target)
            return {"command": command, "ok": True, "text": f"{target} is closed.", "data": None}
        prompt = await self._prompt_for(target, list(args), list(options))
        async with prompt.lock:
            if command and prompt.awaited:
                raise ToolError(f'"{prompt.awaited}" is not answered yet. Send an empty command to wait, or detach.')
            if not (command or prompt.awaited):
                raise ToolError("No answer is pending. Send a command, such as help.")
            if command:
                prompt.child.send(command)
                prompt.awaited = command
            return await self._answer(target, prompt, timeout)

    def close_all(self) -> None:
        for target in list(self._open):
            self._close(target)

    async def _answer(self, target: str, prompt: _Prompt, timeout: float) -> Answer:
        child = prompt.child
        try:
            async with asyncio.timeout(timeout):
                answer = await child.next_answer()
        except TimeoutError:
            return {"command": prompt.awaited, "pending": True, "program_output": child.take_output()}
        except TfdbgError as error:
            self._close(target)
            raise ToolError(f"{error} {target} is closed.") from None
        prompt.awaited = None
        if answer is None:
            status = await child.exit_status()
            self._close(target)
            raise ToolError(f"{target} is not open. The exit status was {status}.\n{child.take_output()}")
        output = child.take_output()
        return bounded(answer | ({"program_output": output} if output else {}))

    async def _prompt_for(self, target: str, args: list[str], options: list[str]) -> _Prompt:
        form = ["attach"] if target.isdecimal() and not os.path.exists(target) else ["--no-attach"]
        words = [*form, "--json", *options, _as_path(target), *args]
        async with self._opening:
            if prompt := self._open.get(target):
                if (args or options) and words != prompt.opened_with:
                    raise ToolError(f"{target} is open with other arguments. Send detach first.")
                return prompt
            if len(self._open) >= _MAX_OPEN:
                raise ToolError(f"{_MAX_OPEN} targets are open. Send detach to one of: {', '.join(self._open)}.")
            prompt = self._open[target] = _Prompt(await Child.start(words, takes_commands=True), words)
            return prompt

    def _close(self, target: str) -> None:
        if prompt := self._open.pop(target, None):
            prompt.child.kill()


def _as_path(target: str) -> str:
    """So that a file's name is never taken for a flag."""
    return f"./{target}" if target.startswith("-") else target
