from docs.make_commands import PAGE, page
from tfdbg_cli.handlers.catalog import all_commands


def test_command_reference_is_current():
    assert PAGE.read_text(encoding="utf-8") == page(), "Run: python -m docs.make_commands"


def test_every_command_and_flag_is_explained():
    assert [command.name for command in all_commands() if not command.summary] == []
    assert [(command.name, flag.name) for command in all_commands() for flag in command.flags if not flag.help] == []
