"""Does what a page's `console` and `diff` blocks tell a reader to do. The tests and `docs/make_screens.py` share it."""

import os
import re
import shlex
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass, field
from importlib.util import find_spec

from tests.docs.pages import PROMPT, ROOT, missing_from

_FRAMEWORKS = {"flax", "jax", "keras", "onnxruntime", "tensorflow", "torch", "transformers", "tvm"}
_PROGRAMS = {"python": [], "tfdbg": ["-m", "tfdbg_cli"], "torchrun": ["-m", "torch.distributed.run"]}
_SECONDS_FOR_A_JOB_TO_ANSWER = 120
_SECONDS_FOR_A_JOB_TO_SETTLE = 10


@dataclass
class Typed:
    """A command, the lines shown under it, and the commands typed at the prompt that it opens."""

    line: str
    row: int  # of the page, from 0
    shown: list[str] = field(default_factory=list)
    at_prompt: list["Typed"] = field(default_factory=list)


@dataclass
class Edit:
    """A `diff` block. Its first line is `--- FILE`."""

    lines: list[str] = field(default_factory=list)

    def apply(self, folder):
        path = folder / self.lines[0].removeprefix("--- ")
        old, new = ("".join(f"{line[1:]}\n" for line in self.lines[1:] if line[:1] != sign) for sign in "+-")
        source = path.read_text("utf-8")
        assert source.count(old) == 1, f"{path.name} does not hold:\n{old}"
        path.write_text(source.replace(old, new), "utf-8")


def steps(page):
    """The page's shell commands and edits, in order. A prompt stays open from one block to the next."""
    found, language = [], None
    for row, line in enumerate(page.read_text("utf-8").splitlines()):
        if line.startswith("```"):
            language = line.removeprefix("```")
            found += [Edit()] if language == "diff" else []
        elif language == "diff":
            found[-1].lines.append(line)
        elif language == "console" and line.startswith("$ "):
            found.append(Typed(line.removeprefix("$ "), row))
        elif language == "console" and line.startswith(PROMPT):
            found[-1].at_prompt.append(Typed(line.removeprefix(PROMPT), row))
        elif language == "console":
            (found[-1].at_prompt or found)[-1].shown.append(line)
    return found


def missing_frameworks(text):
    """Those that the examples named in the text import. They are looked for, and not imported."""
    sources = "\n".join((ROOT / example).read_text("utf-8") for example in re.findall(r"examples/\w+\.py", text))
    imported = set(re.findall(r"^(?:import|from) (\w+)", sources, re.MULTILINE))
    return sorted(name for name in imported & _FRAMEWORKS if not find_spec(name))


def play(page, folder):
    """Yields each command with what it printed. `folder` must be empty."""
    shutil.copytree(ROOT / "examples", folder / "examples")
    job = None
    try:
        for step in steps(page):
            if isinstance(step, Edit):
                step.apply(folder)
            elif step.line.endswith(" &"):
                job = _start(step.line.removesuffix(" &"), folder, subprocess.DEVNULL)
            elif step.line == "kill %1":
                job.terminate()
                job.wait()
            else:
                output = _when_ready(step, folder) if job and job.poll() is None else run(step, folder)
                answers = re.split(f"^{PROMPT}.*\n", output, flags=re.MULTILINE)
                yield from zip([step, *step.at_prompt], answers, strict=True)
    finally:
        if job:
            job.terminate()
            job.wait()


def run(typed, folder):
    """Both output streams, as a terminal would mix them. The commands of a prompt are given with -x."""
    flags = " ".join(f"-x {shlex.quote(command.line)}" for command in typed.at_prompt)
    line = typed.line.replace("--ui curses", "--ui batch")
    process = _start(re.sub(r"^tfdbg( diff| attach)?", lambda form: f"{form[0]} {flags}", line), folder)
    output = process.communicate()[0]
    may_find_something = re.match(r"tfdbg (audit|check|diff)", line)
    assert process.returncode in ((0, 1) if may_find_something else (0,)), f"$ {line}\n{output}"
    assert "Traceback" not in output and "Warning" not in output, f"$ {line}\n{output}"
    return output


def _when_ready(typed, folder):
    """Asks again until the job in the background has got as far as the page shows, as a reader would."""
    deadline = time.monotonic() + _SECONDS_FOR_A_JOB_TO_ANSWER
    shown = [line for command in (typed, *typed.at_prompt) for line in command.shown]
    while time.monotonic() < deadline:
        time.sleep(2)
        try:
            output = run(typed, folder)
        except AssertionError:  # the job has no socket yet
            continue
        if missing_from(output, shown) is None:
            return output
        if missing_from(output, shown[:1]) is None:  # the ranks count as stalled one after another
            deadline = min(deadline, time.monotonic() + _SECONDS_FOR_A_JOB_TO_SETTLE)
    return run(typed, folder)


def _start(line, folder, output=subprocess.PIPE):
    program, *arguments = shlex.split(line, comments=True)
    settings = {"PYTHONUNBUFFERED": "1", "PYTHONUTF8": "1", "COLUMNS": "100"}
    return subprocess.Popen(
        [*([sys.executable, *_PROGRAMS[program]] if program in _PROGRAMS else [program]), *arguments],
        cwd=folder,
        env=os.environ | settings,
        stdin=subprocess.DEVNULL,
        stdout=output,
        stderr=subprocess.STDOUT,
        encoding="utf-8",
    )
