"""The real program in a pseudo-terminal, by typing and by clicking."""

import re

import numpy as np
import onnxruntime
import pytest

from tests import real_models
from tests.terminal import Terminal

MENU = 1


def test_demo_is_explained_by_clicking_alone():
    with Terminal(["tfdbg"]) as terminal:
        terminal.click("run", MENU)
        terminal.wait_for("Inf was born at ffn/down")
        assert "NaN in logits" in terminal.rows[0]
        terminal.click("ffn/down_out")
        terminal.wait_for("[0,0]")
        terminal.click("‹", MENU)
        terminal.click("[step here]")
        terminal.wait_for("-->")
        terminal.click("exit", MENU)
        assert terminal.wait_for_exit() == 0
        assert terminal.is_restored


@pytest.mark.parametrize(
    ("model", "feed", "size"),
    [
        (real_models.minilm, real_models.minilm_feed(length=16), (120, 40)),
        (real_models.piper, real_models.piper_feed(length=4, noise=False), (120, 40)),
        (real_models.silero, real_models.silero_feed(), (80, 24)),
    ],
    ids=["MiniLM", "Piper", "Silero"],
)
def test_real_model_shows_what_onnx_runtime_computes(tmp_path, model, feed, size):
    session = onnxruntime.InferenceSession(model())
    name, expected = session.get_outputs()[0].name, session.run(None, feed)[0]
    np.savez(tmp_path / "feed.npz", **feed)
    with Terminal(["tfdbg", model(), "--feed", "feed.npz"], *size, cwd=tmp_path) as terminal:
        terminal.click("run", MENU)
        terminal.wait_for("run-end")
        terminal.wait_for_prompt()
        terminal.press("end")
        terminal.wait_until(lambda: re.search(r"-([\d,]+) of \1 ", terminal.rows[-2]), "the last line")
        terminal.click_at(3, size[1] - 3)
        terminal.wait_until(lambda: terminal.rows[-2].startswith((" pt ", " print_tensor ")), "the last tensor")
        terminal.enter(f"pt {name}[{', '.join(['-1'] * expected.ndim)}]")
        terminal.wait_for("f32[]")
        terminal.wait_for_prompt()
        (shown,) = [row for row in terminal.rows if re.fullmatch(r" *-?\d[\d.e-]* *", row)]
        assert float(shown) == pytest.approx(expected.flat[-1], rel=1e-4, abs=1e-6)
        terminal.enter("exit")
        assert terminal.wait_for_exit() == 0


def test_script_prints_to_its_own_screen_and_keeps_its_status(tmp_path):
    (tmp_path / "listen.py").write_text(
        "import onnxruntime\n"
        "from tests.real_models import silero, silero_feed\n"
        "print('before')\n"
        "print('speech', onnxruntime.InferenceSession(silero()).run(None, silero_feed())[0].shape)\n"
        "raise SystemExit(input('status? ') == 'one')\n"
    )
    with Terminal(["tfdbg", "listen.py"], cwd=tmp_path) as terminal:
        terminal.enter("step")
        terminal.wait_for("-->")
        terminal.enter("detach")
        terminal.wait_for("status?")
        assert terminal.is_restored
        terminal.type("one\r")
        assert terminal.wait_for_exit() == 1
        assert terminal.text.split("\n")[:3] == ["before", "speech (1, 1)", "status? one"]
