import pytest

from tests.shell.toy import SCREEN, text_of
from tfdbg_cli.debugger import Debugger
from tfdbg_cli.handlers.catalog import all_commands
from tfdbg_cli.shell.dispatcher import Shell

NEW = [command.name for command in all_commands() if command.gives_way]


def mine(args, screen_info=None):
    return ["mine"]


@pytest.mark.parametrize("name", NEW)
@pytest.mark.parametrize("as_alias", [False, True])
def test_a_programs_command_wins_over_a_newer_built_in_one(name, as_alias):
    shell = Shell(Debugger(), all_commands())
    shell.register_command_handler("own" if as_alias else name, mine, "Mine.", [name] if as_alias else None)
    assert text_of(shell.execute(name, SCREEN)) == "mine"
    assert "Mine." in text_of(shell.execute(f"help {name}", SCREEN))
    with pytest.raises(ValueError, match="already names"):
        shell.register_command_handler(name, mine, "Twice.")


def test_a_refused_command_takes_no_name():
    shell = Shell(Debugger(), all_commands())
    with pytest.raises(ValueError, match="already names the command step"):
        shell.register_command_handler("skip", mine, "Mine.", ["s"])
    assert not shell.registry.find("skip").verbatim
    assert {"samples", "retry", "skip"} <= set(NEW)
