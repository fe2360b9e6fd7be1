import shlex

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.shell.toy import SCREEN, text_of
from tfdbg_cli.shell.declare import command
from tfdbg_cli.shell.output import CommandLine, Output
from tfdbg_cli.shell.tokens import quote, tokenize

seeded = settings(
    derandomize=True, database=None, deadline=None, max_examples=300, suppress_health_check=list(HealthCheck)
)
SYNTAX = [*" '\"`[]\\$>-=#/@,\n\x1b\u202e\xa0\udc80", "$'", "--", "-a", "-d", "-n", "\\x", "x", "1", "é"]
awkward_text = st.text() | st.lists(st.sampled_from(SYNTAX), max_size=12).map("".join)


@seeded
@given(name=awkward_text)
def test_any_quoted_name_arrives_whole(shell, name):
    assert shell.execute(f"show {quote(name)} -a", SCREEN).data["name"] == name
    assert [word.text for word in tokenize(f"pt {quote(name)}[1, 2] -a")] == ["pt", name + "[1, 2]", "-a"]


@seeded
@given(words=st.lists(st.text("ab '\"-=/:>", max_size=6), max_size=5))
def test_posix_quoting_splits_as_a_posix_shell_does(words):
    assert [word.text for word in tokenize(shlex.join(words))] == words


@pytest.mark.filterwarnings("ignore::FutureWarning")  # re's, about sets such as [[]
@seeded
@given(start=st.sampled_from(["show ", "eval ", "help ", "count 5 ", "/", "@", ""]), rest=awkward_text)
def test_no_line_reaches_a_bug(shell, start, rest):
    line = start + rest.replace("/", "")  # a redirection stays in the test's folder
    assert "Traceback" not in text_of(shell.execute(line, SCREEN))
    assert shell.complete(line, len(line)).start <= len(line)


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("show my input", {"name": "my input"}),
        ("show x[..., -3:] -a", {"name": "x[..., -3:]", "all": True}),
        ("show x [1,  -2]", {"name": "x [1,  -2]"}),
        ("show -3", {"name": "-3"}),
        ("show -inf", {"name": "-inf"}),
        ("show -- -a", {"name": "-a", "all": False}),
        ("show x -ar", {"all": True, "reverse": True}),
        ("show x -rd7", {"reverse": True, "depth": 7}),
        ("show x -d 1 --max_depth 2", {"depth": 2}),
        ("show x -d -1", {"depth": -1}),
        ("show x -max_depth 4", {"depth": 4}),
        ("show --max-depth=5 x --all", {"depth": 5, "all": True}),
        ("show x -e >5ms", {"above": ">5ms"}),
        (r"show x -n \d+\[\.(?P<a>b)$", {"pattern": r"\d+\[\.(?P<a>b)$"}),
        ("show x --tag a --tag 'b c'", {"tags": ["a", "b c"]}),
        ("show <lambda>/mul", {"name": "<lambda>/mul"}),
        ("eval `a b`  +  'c'", {"expression": "`a b`  +  'c'"}),
        ("eval -a `x` -np.pi", {"expression": "`x` -np.pi", "all": True}),
        ("eval -np.pi", {"expression": "-np.pi"}),
        ("eval `x` - 1 -w out.npy -a", {"expression": "`x` - 1", "all": True, "write": "out.npy"}),
    ],
)
def test_words_reach_their_parameters(shell, line, expected):
    output = shell.execute(line, SCREEN)
    assert output.ok, text_of(output)
    assert {key: output.data[key] for key in expected} == expected


@pytest.mark.parametrize("right", ["0", "1.e4", "-1.5", "1/2", "`a/b.c`", "np.pi", "inf", "mean", "np.max(`y`)", "'a'"])
def test_greater_than_in_an_expression_compares(shell, tmp_path, right):
    for expression in (f"`x` > {right}", f"`x` >{right}", f"`x` >= {right}"):
        assert shell.execute(f"eval {expression}", SCREEN).data["expression"] == expression
    assert not list(tmp_path.iterdir())


def test_output_goes_to_a_file(shell, tmp_path):
    shell.execute("show a > out", SCREEN)
    shell.execute("show b >>out", SCREEN)
    shell.execute("eval `x` > 0 -a > 'my file.txt'", SCREEN)
    assert (tmp_path / "out").read_text() == "showing <a>\nshowing <b>\n"
    assert (tmp_path / "my file.txt").read_text() == "`x` > 0\n"


def test_failed_command_leaves_the_file_alone(shell, tmp_path):
    (tmp_path / "out").write_text("precious")
    assert not shell.execute("fail politely > out", SCREEN).ok
    assert (tmp_path / "out").read_text() == "precious"


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("shwo x", "Did you mean show?"),
        ("show x --revers", "Did you mean --reverse?"),
        ("show", "show needs NAME"),
        ("show x -d", "-d needs a value"),
        ("show x -d many", '"many" is not a whole number'),
        ("show x -s colour", "not one of name, size"),
        ("show x -n (", "not a regular expression"),
        ("show x --all=yes", "takes no value"),
        ("show 'x", "quote is not closed"),
        ("show x -n 'a", "quote is not closed"),
        ("show x >", "takes one file name"),
        ("show x > no/such/folder", "Cannot write no/such/folder"),
        ("names extra", 'does not expect "extra"'),
        pytest.param("show " + "x" * 2_000_000, "may be 1,000,000 characters", id="too long"),
    ],
)
def test_bad_line_gets_a_message(shell, line, message):
    output = shell.execute(line, SCREEN)
    assert not output.ok
    assert message in text_of(output)
    assert len(output.lines) <= 2


@pytest.mark.timeout(20)
@pytest.mark.parametrize("piece", ["[", "[]", "$'\\", "a/", "1.", "a.", "> "])
def test_long_repetitive_lines_are_answered(shell, piece):
    for start in ("eval `x` > ", "@"):
        assert "Traceback" not in text_of(shell.execute(start + piece * 50_000 + "!", SCREEN))


def test_command_can_ask_for_its_line(shell):
    @command()
    def echo(debugger, typed: CommandLine, words: list[str]):
        return Output(data=typed.line)

    shell.registry.add(echo)
    assert shell.execute("echo 'a > b'  c > out", SCREEN).data == "echo 'a > b'  c"


def test_unknown_type_fails_at_declaration():
    with pytest.raises(TypeError, match="Kind"):

        @command()
        def odd(debugger, value: complex):
            return Output()
