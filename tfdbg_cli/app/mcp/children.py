"""Runs a form of the command line in a child process, and reads its JSON."""

import asyncio
import json
import os
import signal
import sys
from contextlib import suppress
from typing import Any

from tfdbg_cli.core.errors import Unsupported

_MAX_LINE_BYTES = 256 << 20
_OUTPUT_BYTES = 2000
_EXIT_SECONDS = 10
_POLL_SECONDS = 0.05


class Child:
    """Under `--json` its standard output holds only tfdbg's answers, and the program's own goes to standard error."""

    def __init__(self, process: asyncio.subprocess.Process) -> None:
        self._process = process
        self._output = b""
        self._reading = asyncio.create_task(self._keep_end_of_output())

    @classmethod
    async def start(cls, words: list[str], takes_commands: bool = False) -> "Child":
        process = await asyncio.create_subprocess_exec(
            *(sys.executable, "-m", "tfdbg_cli", *words),
            stdin=asyncio.subprocess.PIPE if takes_commands else asyncio.subprocess.DEVNULL,
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
            limit=_MAX_LINE_BYTES,
            start_new_session=True,  # so that `kill` also reaches the program's workers
        )
        return cls(process)

    def send(self, command: str) -> None:
        assert self._process.stdin
        self._process.stdin.write(f"{command}\n".encode(errors="replace"))

    async def next_answer(self) -> dict[str, Any] | None:
        """None once the child has no more to say."""
        assert self._process.stdout
        try:
            line = await self._process.stdout.readline()
            return dict(json.loads(line)) if line else None
        except ValueError:
            raise Unsupported("The answer is too large, or was cut off.") from None

    def take_output(self) -> str:
        """The end of what the program has printed since the last call."""
        output, self._output = self._output, b""
        return output.decode(errors="replace")

    async def exit_status(self) -> int | None:
        """Wait a little for the child to end. `Process.wait` would also wait for workers that share its pipes."""
        with suppress(TimeoutError):
            async with asyncio.timeout(_EXIT_SECONDS):
                while self._process.returncode is None:
                    await asyncio.sleep(_POLL_SECONDS)
        await asyncio.wait([self._reading], timeout=_POLL_SECONDS)
        return self._process.returncode

    def kill(self) -> None:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._process.pid, signal.SIGKILL)

    async def _keep_end_of_output(self) -> None:
        assert self._process.stderr
        while chunk := await self._process.stderr.read(1 << 16):
            self._output = (self._output + chunk)[-_OUTPUT_BYTES:]
