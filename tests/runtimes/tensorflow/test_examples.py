import subprocess
import sys

from tests.terminal import ROOT, Terminal

KERAS = ROOT / "examples/tensorflow_keras_fit.py"


def test_a_keras_model_is_browsed_stepped_and_mended_in_a_terminal():
    with Terminal(["tfdbg", KERAS], columns=120, timeout=200) as terminal:
        terminal.enter("run -t 2")
        terminal.wait_for("net/hidden/MatMul:0")
        terminal.click("net/hidden/MatMul:0")
        terminal.wait_for("[4,8]")
        terminal.enter("break net/log_features/Log")
        terminal.enter("continue")
        terminal.wait_for("1 -Inf")
        terminal.enter("inject net/log_features/Log:0[1, 1] 0")
        terminal.enter("step -t 2")
        terminal.wait_for("net/hidden/MatMul (MatMul)")
        terminal.enter("detach")
        assert terminal.wait_for_exit() == 0
        loss = next(row for row in terminal.rows if row.startswith("loss"))
        assert 0 < float(loss.split()[1]) < 100


def test_the_session_example_stops_at_the_unscaled_batch():
    command = [sys.executable, ROOT / "examples/tensorflow_session.py"]
    done = subprocess.run(command, input="run -f has_inf_or_nan\nwhy\n", capture_output=True, text=True, check=True)
    assert "born at cross_entropy/Log (Log, float32) in step 4" in done.stdout
    assert "step 4 loss nan" in done.stdout
