"""Reports in a real browser. The tests are skipped unless Chromium and its driver are on the path."""

import json
import re
import shutil

import pytest

from tests.handlers.report.programs import CHROMIUM_FLAGS, HOSTILE, changed_pair, faulty_model, tfdbg

webdriver = pytest.importorskip("selenium.webdriver")


@pytest.fixture(scope="module")
def browser():
    chromium, driver = shutil.which("chromium"), shutil.which("chromedriver")
    if not (chromium and driver):
        pytest.skip("Chromium is not installed")
    options = webdriver.ChromeOptions()
    options.binary_location = chromium
    for flag in CHROMIUM_FLAGS:
        options.add_argument(flag)
    options.set_capability("goog:loggingPrefs", {"browser": "ALL", "performance": "ALL"})
    with webdriver.Chrome(options, webdriver.ChromeService(driver)) as opened:
        yield opened


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("reports")
    tfdbg("check", "--report", folder / "check.html", *faulty_model(HOSTILE).save(folder))
    tfdbg("diff", "--report", folder / "diff.html", *changed_pair(folder, HOSTILE))
    return {form: (folder / f"{form}.html").as_uri() for form in ("check", "diff")}


@pytest.mark.parametrize("form", ["check", "diff"])
def test_a_page_fetches_nothing_and_runs_nothing_from_a_name(form, browser, pages):
    browser.get_log("performance")
    browser.get(pages[form])
    events = [json.loads(entry["message"])["message"] for entry in browser.get_log("performance")]
    sent = {event["params"]["request"]["url"] for event in events if event["method"] == "Network.requestWillBeSent"}
    assert {url for url in sent if not url.startswith(("data:", "chrome"))} == {pages[form]}
    assert browser.get_log("browser") == []
    assert f"tfdbg {form}" in browser.title and HOSTILE in browser.find_element("tag name", "h1").text


def test_a_click_sorts_the_pairs_by_number(browser, pages):
    browser.get(pages["diff"])
    table = browser.find_elements("tag name", "table")[-1]

    def sorted_by(heading):
        table.find_element("xpath", f".//button[text()='{heading}']").click()
        return [cell.text for cell in table.find_elements("css selector", "td:first-child")]

    assert sorted_by("Order") == ["last_out", f"{HOSTILE}_out", "copy_out", "x"]
    assert sorted_by("Order") == ["x", "copy_out", f"{HOSTILE}_out", "last_out"]
    assert sorted_by("Relative error")[:2] == ["last_out", f"{HOSTILE}_out"]  # 1 in 6.7, against 7.25 in 188


def luminance(color):
    shares = [int(channel) / 255 for channel in re.findall(r"\d+", color)[:3]]
    red, green, blue = (share / 12.92 if share <= 0.04045 else ((share + 0.055) / 1.055) ** 2.4 for share in shares)
    return 0.2126 * red + 0.7152 * green + 0.0722 * blue


_TEXT_COLORS = """
const behind = (element) => {
    const color = getComputedStyle(element).backgroundColor;
    return color === "rgba(0, 0, 0, 0)" ? behind(element.parentElement) : color;
};
const hasText = (element) => [...element.childNodes].some((child) => child.nodeType === 3 && child.data.trim());
return [...document.querySelectorAll(".tfdbg *")].filter(hasText).map((e) => [getComputedStyle(e).color, behind(e)]);
"""


@pytest.mark.parametrize("scheme", ["light", "dark"])
@pytest.mark.parametrize("form", ["check", "diff"])
def test_all_text_can_be_read_on_a_narrow_screen(form, scheme, browser, pages):
    features = [{"name": "prefers-color-scheme", "value": scheme}]
    browser.execute_cdp_cmd("Emulation.setEmulatedMedia", {"features": features})
    browser.set_window_size(520, 900)
    browser.get(pages[form])
    colors = browser.execute_script(_TEXT_COLORS)
    assert (luminance(colors[1][1]) < 0.1) == (scheme == "dark")
    for pair in colors:
        darker, lighter = sorted(map(luminance, pair))
        assert (lighter + 0.05) / (darker + 0.05) >= 4.5, pair  # the contrast that WCAG asks of text
    assert browser.execute_script("return document.documentElement.scrollWidth <= window.innerWidth")
