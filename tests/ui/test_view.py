import random

import pytest
from wcwidth import wcswidth

from tests.shell.toy import NAMES, opening
from tfdbg_cli.service import wire
from tfdbg_cli.service.server import Service
from tfdbg_cli.shell.text import RichLine, Style
from tfdbg_cli.ui.choose import open_frontend
from tfdbg_cli.ui.view import View


class JsonClient:
    """Passes every argument and result through the socket's codec."""

    def __init__(self, client):
        self._client = client

    def __getattr__(self, name):
        def request(*arguments):
            return wire.loads(wire.dumps(getattr(self._client, name)(*wire.loads(wire.dumps(arguments)))))

        return request


class Driver:
    """The full screen with no terminal under it."""

    def __init__(self, shell, client):
        self.shell, self.client, self.view = shell, client, View(client, color=True)
        self.view.show(client.open_stop(self.view.screen).answer)
        self.view.draw()

    @property
    def rows(self):
        return [row.text for row in self.view.draw()[0]]

    def run(self, line):
        if line:
            self.view.editor.history.add(line)
            self.view.show(self.client.execute(line, self.view.screen))
        self.view.draw()

    def press(self, *keys):
        for key in keys:
            self.run(self.view.press(key))

    def enter(self, line):
        self.press(*line, "enter")


@pytest.fixture(params=["in process", "through JSON"])
def driver(request, shell):
    with Service(shell).paused(open_frontend("batch"), opening, RichLine) as client:
        yield Driver(shell, client if request.param == "in process" else JsonClient(client))


def test_paging_a_hundred_million_lines(driver):
    driver.enter("count")
    driver.press("page down")
    assert "row 19 " in driver.rows[2]
    driver.press("end")
    assert "row 99999999 " in driver.rows[-3]
    assert "line 99,999,981-100,000,000 of 100,000,000" in driver.rows[-2]
    driver.view.mouse("mouse press", 1, 79, 2)
    assert "row 0 " in driver.rows[2]
    driver.view.mouse("mouse drag", 1, 70, 30)
    assert "row 99999999 " in driver.rows[-3]


def test_search_marks_goes_on_and_wraps(driver):
    driver.enter("count 300")
    found = []
    for line in (r"/row \d50", "/", "/", "@[42]"):
        driver.enter(line)
        found += [row.split()[1] for row in driver.rows if row.startswith("›")]
    assert found == ["150", "250", "150", "42"]
    driver.enter("/")
    assert [span.text for row in driver.view.draw()[0] for span in row.spans if span.style is Style.HIGHLIGHT] == [
        "row 150"
    ]


def test_going_back_returns_to_the_same_place(driver):
    driver.enter("count")
    driver.press("page down")
    before = driver.rows[2]
    driver.enter("names")
    driver.press("meta left")
    assert driver.rows[2] == before


def test_tab_reaches_every_link(driver):
    driver.enter("names")
    reached = set()
    for _ in range(2 * len(NAMES) + 4):
        driver.press("tab")
        reached.add(driver.view.press("enter"))
    assert {"prev", "run", "exit", "help"} < reached
    assert {driver.shell.execute(line, driver.view.screen).data["name"] for line in reached if "show" in line} == set(
        NAMES
    )


def test_clicks_are_measured_in_cells(driver):
    driver.enter("names")
    commands = [driver.view.mouse("mouse press", 1, column, 2 + NAMES.index("層/出力")) for column in range(5, 15)]
    assert commands == [None, *["show 層/出力"] * 7, None, "help"]


def test_short_error_leaves_the_page_in_place(driver):
    driver.enter("fail politely")
    assert "welcome" in driver.rows[2]
    assert "That will not do." in driver.rows[-3]
    driver.enter("show a")
    assert "That will not do." not in "".join(driver.rows)


def test_long_line_scrolls_sideways(driver):
    driver.enter("show " + "a" * 150 + "z")
    assert driver.rows[2].rstrip().endswith("a…")
    driver.press("right", "right", "right")
    assert driver.rows[2].rstrip().endswith("az>")


def test_resize_lays_the_page_out_again(driver):
    driver.enter("count")
    driver.view.columns = 40
    assert "row 0 at width 37" in driver.rows[2]


def test_candidates_are_shown_and_cycled(driver):
    driver.press(*"show de", "tab")
    assert driver.rows[-3].split() == ["dense/kernel:0", "dense/bias:0"]
    driver.press("tab", "tab")
    assert driver.view.editor.text == "show dense/bias:0 "


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["ctrl w"], "show "),
        (["meta backspace"], "show dense/"),
        (["ctrl a", "meta f", "ctrl k"], "show"),
        (["meta b", "ctrl u", "ctrl e", " ", "ctrl y"], "bias show dense/"),
        (["ctrl t", "ctrl b", "ctrl d"], "show dense/bis"),
    ],
)
def test_emacs_keys(driver, keys, expected):
    driver.press(*"show dense/bias", *keys)
    assert driver.view.editor.text == expected


def test_history_is_recalled_by_what_is_typed(driver):
    for line in ("show a", "names", "show b", "help"):
        driver.enter(line)
    driver.press(*"sh", "up", "up")
    assert driver.view.editor.text == "show a"
    driver.press("down", "down")
    assert driver.view.editor.text == "sh"
    driver.press("ctrl u", *"ame", "ctrl r")
    assert driver.view.editor.text == "names"


def test_random_use_at_any_size_fills_the_screen_exactly(driver):
    keys = [
        "tab",
        "shift tab",
        "up",
        "down",
        "left",
        "right",
        "end",
        "page down",
        "esc",
        "層",
        "s",
        "ctrl u",
        "meta left",
    ]
    lines = ["names", "count 50", "help", "fail badly", "nonsense", "/e", "show " + "層" * 70, "forward"]
    chance = random.Random(0)
    for _ in range(300):
        driver.view.columns, driver.view.rows = chance.choice([(80, 24), (20, 5), (1, 1), (3, 2), (31, 7)])
        driver.run(chance.choice(lines))
        driver.press(*chance.choices(keys, k=4))
        driver.view.mouse("mouse press", chance.choice([1, 4, 5]), chance.randrange(80), chance.randrange(24))
        assert [wcswidth(row) for row in driver.rows] == [driver.view.columns] * driver.view.rows
