"""The manual's commands run, or at least parse, and show what it says they show."""

import re
import shlex
import subprocess
import sys
from types import SimpleNamespace

import pytest

from tests.docs.pages import PAGES, PROMPT, ROOT, anchors, blocks, links, missing_from, spans
from tests.docs.transcripts import Typed, missing_frameworks, play, steps
from tfdbg_cli.app.cli import entry as cli
from tfdbg_cli.core.errors import BadArguments
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.parser import BadUsage, convert, parse_words
from tfdbg_cli.shell.registry import Registry
from tfdbg_cli.shell.tokens import tokenize
from tfdbg_cli.trace.run import Capability, Run, Runtime

PLACEHOLDER = re.compile(r"\b[A-Z]+\b")
REGISTRY = Registry(all_commands())


def for_pages(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.relative_to(ROOT).as_posix())


def require_frameworks_of(text):
    if missing := missing_frameworks(text):
        pytest.skip(f"its examples need {', '.join(missing)}")


@for_pages([page for page in PAGES if steps(page)])
def test_a_page_shows_what_its_commands_print(page, tmp_path):
    require_frameworks_of(page.read_text("utf-8"))
    for typed, answer in play(page, tmp_path):
        assert missing_from(answer, typed.shown) is None, f"{typed.line} printed:\n{answer}"


@pytest.mark.parametrize(
    ("excerpt", "missing"),
    [
        (["born at  down", "0 … 380 █▁"], None),
        (["Inf ... (MatMul)"], None),
        (["born at up"], "born at up"),
        (["0 … 750"], "0 … 750"),
        (["f16[8,63]"], "f16[8,63]"),
        (["0 … 375", "born at down"], "born at down"),
    ],
)
def test_an_excerpt_may_differ_in_rounding_and_layout_only(excerpt, missing):
    assert missing_from("Inf was born\nat down (MatMul)\n  in  f16[8,64]  0 … 375  █▂", excerpt) == missing


def examples_that_nothing_else_runs():
    played = [step.line for page in PAGES for step in steps(page) if isinstance(step, Typed)]
    users = "".join([*played, *(path.read_text("utf-8") for path in (ROOT / "tests").rglob("*.py"))])
    return [path for path in sorted((ROOT / "examples").glob("*.py")) if path.stem not in users]


@pytest.mark.parametrize("example", examples_that_nothing_else_runs(), ids=lambda path: path.name)
def test_an_example_runs(example, tmp_path):
    require_frameworks_of(f"examples/{example.name}")
    done = subprocess.run([sys.executable, example], cwd=tmp_path, input="", capture_output=True, text=True)
    assert (done.returncode, bool(done.stdout)) == (0, True), done.stderr


@for_pages(PAGES)
def test_links_and_the_files_that_a_page_names_exist(page):
    broken = []
    for link in (address for address in links(page) if not re.match(r"\w+:", address)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    named = re.findall(r"(?<![\w/])(?:examples|benchmarks|tests|docs)/[\w/]+\.py", page.read_text("utf-8"))
    assert broken + [path for path in named if not (ROOT / path).exists()] == []


def code_lines(page):
    """Without a shell's prompt, or the remark that follows a command after a gap."""
    lines = (line.strip() for block in blocks(page, "", "sh", "console") for line in block.splitlines())
    return [re.split(r" {3,}| +# ", line.removeprefix("$ "))[0] for line in lines]


def tfdbg_arguments(line):
    """What a line passes to tfdbg, or None if it does not call it."""
    call = re.search(r"(?:^(?:[A-Z_]+=\S+ )*|&& \S*?|-m )tfdbg(?:_cli)?(?: (.*)|$)", line)
    if call is None or "│" in line:
        return None
    return shlex.split(re.sub(r" [<>|&].*|\[[A-Z.]+\]", "", call[1] or ""))


@pytest.fixture
def shell_problem(monkeypatch, capsys):
    """Gives a line's arguments to the real command line, stopping short of the work."""
    parsed = []
    monkeypatch.setattr(cli, "import_module", lambda name: SimpleNamespace(run=parsed.append))

    def problem(arguments, is_mention):
        try:
            cli.main(arguments)
        except SystemExit as stop:
            complaint = capsys.readouterr().err.strip().rpartition("\n")[2] if stop.code else None
            incomplete = complaint and re.search(r"are required|give a TARGET|expected one|['\"][A-Z]+['\"]", complaint)
            return None if is_mention and incomplete else complaint
        commands = getattr(parsed.pop(), "commands", None) or ()
        return next(filter(None, (prompt_problem(command, is_mention) for command in commands)), None)

    return problem


def prompt_problem(line, is_mention=False):
    """Names of tensors and nodes are not judged, as there is no program here."""
    if line.startswith(("/", "@")):
        return None
    name, *words = tokenize(line)
    if name.text not in REGISTRY.by_name:
        return "no such command"
    command, run = REGISTRY.by_name[name.text], Run(Runtime("none", Capability.VALUES), number=1)
    try:
        convert(command, parse_words(command, line, words), Debugger.of_runs([run], run))
    except BadUsage as error:
        return None if is_mention and " needs " in str(error) else str(error)
    except BadArguments as error:
        refused = re.match(r'"(.*)" is not (one of|a whole number|a number)', str(error))
        return str(error) if refused and not PLACEHOLDER.search(refused[1]) else None
    return None


@for_pages(PAGES)
def test_every_tfdbg_line_parses(page, shell_problem):
    written = [*((line, False) for line in code_lines(page)), *((span, True) for span in spans(page))]
    calls = [(line, tfdbg_arguments(line), is_mention) for line, is_mention in written]
    problems = {line: shell_problem(words, is_mention) for line, words, is_mention in calls if words is not None}
    assert {line: problem for line, problem in problems.items() if problem} == {}


@for_pages(PAGES)
def test_every_prompt_command_parses(page):
    def is_command(line):
        # A usage line, such as `run [FLAGS]`, is made from the declaration itself.
        return line.partition(" ")[0] in REGISTRY.by_name and not re.search(r" \[+(?:[A-Z]|\w+\|)", line)

    lines = code_lines(page)
    if any(line.startswith(PROMPT) for line in lines):  # the other lines of its blocks are output
        typed = [line.removeprefix(PROMPT) for line in lines if line.startswith(PROMPT)]
    else:
        typed = [line for line in lines if is_command(line)]
    problems = {line: prompt_problem(line, is_mention=bool(PLACEHOLDER.search(line))) for line in typed}
    problems |= {span: prompt_problem(span, is_mention=True) for span in spans(page) if is_command(span)}
    assert {line: problem for line, problem in problems.items() if problem} == {}


def test_the_parsers_used_here_refuse_wrong_commands(shell_problem):
    assert "--fed" in shell_problem(tfdbg_arguments("tfdbg model.onnx --fed x.npy"), is_mention=True)
    assert "no flag" in shell_problem(tfdbg_arguments("tfdbg model.onnx -x 'run --fast'"), is_mention=False)
    assert "required" in shell_problem(tfdbg_arguments("torchrun -m tfdbg_cli record train.py"), is_mention=False)
    assert "is not one of" in prompt_problem("profile flame")
    assert "needs" in prompt_problem("history")
    assert prompt_problem("histroy loss") == "no such command"
