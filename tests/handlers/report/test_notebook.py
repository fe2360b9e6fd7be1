"""tfdbg in a real Jupyter kernel."""

from textwrap import dedent

import pytest

from tests.app.forking import ROOT

manager = pytest.importorskip("jupyter_client.manager")
pytest.importorskip("ipykernel")


@pytest.fixture(scope="module")
def cell():
    """Runs a cell, and answers its prompts with `typed`. Gives the reply's status, the text and the HTML outputs."""
    kernel, client = manager.start_new_kernel(cwd=str(ROOT))

    def run(code, typed=()):
        answers, text, html = iter(typed), [], []

        def collect(message):
            content = message["content"]
            text.append(content.get("text") or content.get("evalue") or content.get("data", {}).get("text/plain", ""))
            html.extend(filter(None, [content.get("data", {}).get("text/html")]))

        def answer(request):
            client.input(next(answers))

        reply = client.execute_interactive(dedent(code), output_hook=collect, stdin_hook=answer, timeout=120)
        return reply["content"]["status"], "".join(text), html

    run("import tfdbg_cli\nfrom tests.handlers.report.programs import *\nmodel = faulty_model()")
    yield run
    client.stop_channels()
    kernel.shutdown_kernel(now=True)


def test_a_fault_and_a_tensor_are_drawn_and_exit_ends_only_the_debugging(cell):
    code = """
        session = tfdbg_cli.wrap(model.session, stop="fault")
        print("the program got", model.run(session)[0].shape)
    """
    status, text, (finding, tensor) = cell(code, ["plot x", "lt", "exit"])
    assert status == "ok" and "the program got (6, 8)" in text and "turn_out" in text
    assert "NaN was born at" in finding and "Heat map of root_out" in finding and "<script" not in finding
    assert "Histogram of x" in tensor
    assert cell("print(6 * 7)")[:2] == ("ok", "42\n")


def test_a_cell_that_ends_with_a_tensor_draws_it(cell):
    code = """
        session = tfdbg_cli.wrap(model.session, commands=["run"])
        model.run(session)
        session.current_run.named("x")[0]
    """
    status, _, html = cell(code)
    assert status == "ok" and "Heat map of x" in html[-1]


def test_a_cell_that_ends_with_a_difference_draws_it(cell, tmp_path):
    code = f"""
        from pathlib import Path
        tfdbg_cli.diff(*changed_pair(Path({str(tmp_path)!r}))[:2], model.feed)
    """
    status, _, (html,) = cell(code)
    assert status == "ok" and "bend" in html and "Error along the model" in html
