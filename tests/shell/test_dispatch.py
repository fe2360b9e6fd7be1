import argparse
import stat

import pytest

from tests.shell.toy import SCREEN, text_of, toy_shell
from tfdbg_cli.core.progress import progress_to
from tfdbg_cli.shell.text import Menu, MenuItem, RichLine
from tfdbg_cli.shell.user_text import RichTextLines
from tfdbg_cli.ui.history import History


def test_bug_in_a_handler_shows_a_traceback_and_a_user_error_does_not(shell):
    assert "ZeroDivisionError" in text_of(shell.execute("fail badly", SCREEN))
    assert "Traceback" in text_of(shell.execute("fail badly", SCREEN))
    assert text_of(shell.execute("fail politely", SCREEN)) == "That will not do."


def test_lazy_line_that_raises_is_shown_as_an_error(shell):
    first, second = shell.execute("fail late", SCREEN).lines
    assert "ZeroDivisionError" in first.text
    assert second.text == "1"


def test_ctrl_c_cancels_a_command(shell):
    def interrupt(*report):
        raise KeyboardInterrupt

    with progress_to(interrupt):
        output = shell.execute("spin", SCREEN)
    assert (output.ok, text_of(output)) == (False, "Cancelled.")


def test_exit_passes_through(shell):
    with pytest.raises(SystemExit):
        shell.execute("exit", SCREEN)


def test_users_handler_gets_words_and_screen(shell):
    def handler(args, screen_info=None):
        return RichTextLines([repr(args), RichLine(str(screen_info["cols"]))], menu=Menu([MenuItem("again", "mine")]))

    shell.register_command_handler("mine", handler, "My own.", prefix_aliases=["mi"])
    output = shell.execute("mi -x 'a b'", SCREEN)
    assert text_of(output) == "['-x', 'a b']\n80"
    assert output.menu.captions() == ["again"]
    assert "My own." in text_of(shell.execute("help", SCREEN))


def test_argparse_in_a_users_handler_cannot_end_the_program(shell):
    shell.register_command_handler("mine", lambda args, screen_info: argparse.ArgumentParser().parse_args(args), "")
    assert "refused its arguments" in text_of(shell.execute("mine --what", SCREEN))


@pytest.mark.parametrize(("prefix", "aliases"), [("show", []), ("mine", ["r"]), ("", []), ("two words", [])])
def test_clashing_or_untypable_name_is_refused_whole(shell, prefix, aliases):
    with pytest.raises(ValueError):
        shell.register_command_handler(prefix, print, "", aliases)
    assert not shell.execute("mine", SCREEN).ok


def test_help_comes_from_the_declaration(shell):
    page = text_of(shell.execute("help show", SCREEN))
    assert "show NAME [FLAGS]" in page
    assert "-d, -max_depth, --max_depth N" in page
    assert "How deep. (default: 3)" in page
    assert text_of(shell.execute("show --help", SCREEN)) == page


def test_search_and_jump_print_lines_where_nothing_scrolls(shell):
    shell.execute("count 30", SCREEN)
    assert [match["line"] for match in shell.execute(r"/row \d?7", SCREEN).data] == [8, 18, 28]
    assert text_of(shell.execute("@[12, 0]", SCREEN)) == "row 12 at width 80"
    assert "No line matches" in text_of(shell.execute("/absent", SCREEN))


def test_prev_and_forward_walk_the_screens(shell):
    for line in ("show a", "fail politely", "show b"):
        shell.execute(line, SCREEN)
    assert text_of(shell.execute("prev", SCREEN)) == "showing <a>"
    assert not shell.execute("prev", SCREEN).ok
    assert text_of(shell.execute("forward", SCREEN)) == "showing <b>"


def test_lazy_screens_do_not_outlive_their_stop(shell):
    for line in ("show a", "count", "run"):
        shell.execute(line, SCREEN)
    assert text_of(shell.pages.current.output) == "showing <a>"


@pytest.mark.parametrize(
    ("line", "completed"),
    [
        ("sh", "show "),
        ("show de", "show dense/"),
        ("show dense/k", "show dense/kernel:0 "),
        ("show kernel", "show dense/kernel:0 "),
        ("show my", "show 'my "),
        ("show 'my i", "show 'my input' "),
        ("show my ot", "show 'my other input' "),
        ("show x --rev", "show x --reverse "),
        ("show x -s si", "show x -s size "),
        ("show x -w no", "show x -w 'notes here.txt' "),
        ("names > no", "names > 'notes here.txt' "),
        ("eval np.abs(`my i", "eval np.abs(`my input`"),
        ("help cou", "help count "),
        ("config set mo", "config set mouse_mode "),
        ("r b", "r blue "),
    ],
)
def test_tab_completes_by_context(shell, tmp_path, line, completed):
    (tmp_path / "notes here.txt").touch()
    shell.register_tab_comp_context(["run"], ["blue", "red"])
    found = shell.complete(line + " ignored", len(line))
    assert line[: found.start] + found.common == completed


def test_setting_outlasts_the_session(shell):
    assert shell.execute("config set graph_recursion_depth 7", SCREEN).ok
    assert toy_shell().settings.graph_recursion_depth == 7
    assert not shell.execute("config set graph_recursion_depth deep", SCREEN).ok


def test_hand_edited_settings_are_read_and_kept(shell):
    path = shell.settings.path
    path.parent.mkdir(parents=True)
    path.write_bytes(b"\xef\xbb\xbfmouse_mode = Off  # I select text\r\n\r\ndepth = 3\r\n")
    assert shell.settings.mouse_mode is False
    assert "Line 3" in text_of(shell.execute("config set graph_recursion_depth 5", SCREEN))
    assert "# I select text\n\ndepth = 3\n" in path.read_text()


def test_home_that_cannot_be_written_costs_only_persistence(shell, tmp_path):
    (tmp_path / "config").touch()
    (tmp_path / "state").touch()
    assert "this session only" in text_of(shell.execute("config set mouse_mode off", SCREEN))
    assert shell.settings.mouse_mode is False
    history = History()
    history.add("run")
    assert history.entries == ["run"]


def test_history_persists_privately(shell):
    for line in ("show a", "run", "show b", "show b"):
        History().add(line)
    assert History().matching("sh") == ["show b", "show a"]
    assert stat.S_IMODE(History().path.stat().st_mode) == 0o600
