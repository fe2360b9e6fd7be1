"""`save` after a `diff` writes a recording that opens on the comparison."""

import json

import pytest

from tests.handlers.report.programs import changed_pair, tfdbg


@pytest.fixture
def saved(tmp_path, capfd):
    def save(*flags):
        folder = tmp_path / "kept"
        assert tfdbg("diff", *changed_pair(tmp_path), "-x", " ".join(["save", str(folder), *flags])) == 1
        assert "and the comparison" in capfd.readouterr().out
        for model in tmp_path.glob("*.onnx"):
            model.unlink()
        return folder

    return save


def test_it_opens_on_the_same_answer_without_the_models(saved, capfd):
    folder = saved()
    assert tfdbg(folder, "--json", "-x", "diff", "-x", "diff -l") == 0
    answer, pairs = (json.loads(line) for line in capfd.readouterr().out.splitlines()[-2:])
    assert "bend" in json.dumps(answer) and "diverge" in json.dumps(answer) and "last_out" in json.dumps(pairs)
    assert "When it was saved" not in json.dumps(answer)


def test_without_values_it_never_says_that_the_sides_are_the_same(saved, capfd):
    tfdbg(saved("--no-values"), "-x", "diff")
    text = " ".join("".join(capfd.readouterr()).split())
    assert "bend" in text and "diverge" in text.lower()


def test_without_source_it_holds_no_path(saved, tmp_path):
    assert str(tmp_path) not in (saved("--no-source") / "comparison.json").read_text()


@pytest.mark.parametrize("content", ["{", "[]", '{"sides": [], "unseen": []}'])
def test_the_runs_still_open_if_the_comparison_is_damaged(content, saved, capfd):
    folder = saved()
    (folder / "comparison.json").write_text(content)
    assert tfdbg(folder, "-x", "lt", "-x", "run_info") == 0
    text = "".join(capfd.readouterr())
    assert "bend_out" in text and "comparison.json cannot be read" in " ".join(text.split())
