from pathlib import Path

from tests.support import check
from tests.terminal import Terminal

EXAMPLE = Path(__file__).parents[3] / "examples/tvm_onnx_model.py"


def test_example_is_blamed_on_its_onnx_node():
    origin = check(EXAMPLE)["origin"]
    assert (origin["node"], origin["op"], origin["tensor"], origin["index"]) == ("scale", "Div", "shares", [1, 0])


def test_example_is_browsed_stepped_and_edited_in_a_terminal():
    with Terminal(["tfdbg", EXAMPLE], columns=120, rows=40, timeout=240) as terminal:
        terminal.enter("step")
        terminal.wait_for("project")
        terminal.enter("pt projected")
        terminal.wait_for("-56")  # -(1 * 4 + 2 * 8 + 3 * 12)
        for command in ("step", "inject active 1", "continue"):
            terminal.enter(command)
        terminal.wait_for("run-end")
        terminal.enter("detach")
        assert terminal.wait_for_exit() == 0
        assert f"shares: {[[0.25] * 4] * 2}".encode() in terminal.transcript
