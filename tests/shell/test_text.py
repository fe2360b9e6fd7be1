import unicodedata

import pytest
from wcwidth import wcswidth

import tfdbg_cli
from tfdbg_cli.shell.lazy_lines import LazyLines, chain_lines
from tfdbg_cli.shell.text import MenuItem, RichLine, Span, Style
from tfdbg_cli.shell.user_text import RichTextLines
from tfdbg_cli.shell.widths import fit


def test_controls_become_visible():
    assert Span("a\x1b[2J\n\x9b\u202eb").text == r"a\x1b[2J\n\x9b\u202eb"
    everything = RichLine("".join(map(chr, range(0x10000)))).text
    assert not [each for each in everything if unicodedata.category(each) in ("Cc", "Cs", "Zl", "Zp")]


def test_font_attributes_give_styles_and_links():
    line = tfdbg_cli.RichLine("see ") + tfdbg_cli.RichLine("this", font_attr=["bold", "red", MenuItem(None, "pt x")])
    assert line.spans == (Span("see "), Span("this", Style.ERROR, "pt x"))
    assert len(line) == 8


def test_segments_style_part_of_a_line():
    lines = RichTextLines(["one", "two three"], font_attr_segs={1: [(4, 9, "bold")]})
    lines.extend(RichTextLines("four\nfive"))
    assert lines.lines == ["one", "two three", "four", "five"]
    assert lines.rich_lines[1].spans == (Span("two "), Span("three", Style.BOLD))


def test_chained_lines_are_made_only_when_read():
    made = []
    huge = LazyLines(10**12, lambda number: made.append(number) or RichLine(str(number)))
    lines = chain_lines([RichLine("head")], [], huge, [RichLine("foot")])
    assert [line.text for line in lines[-2:]] == [str(10**12 - 1), "foot"]
    assert made == [10**12 - 1]


@pytest.mark.parametrize("text", ["encoder/layer.11/output", "層の出力/密な層", "e\u0301" * 9, "a\nb"])
def test_fit_gives_exactly_the_width(text):
    assert [wcswidth(fit(text, width)) for width in range(30)] == list(range(30))


def test_fit_keeps_both_ends():
    assert fit("encoder/layer.11/output", 13) == "enco…1/output"
