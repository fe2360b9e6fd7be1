"""Signals reach the program as they would without tfdbg, and those that are meant for tfdbg do it no harm."""

import json
import signal
import sys
from functools import partial
from importlib.util import find_spec
from types import SimpleNamespace

import pytest

import tfdbg_cli
from tests.app.scripts import script, training_script
from tests.onnx_models import dense
from tests.support import run_tfdbg
from tests.terminal import Terminal
from tfdbg_cli.core.streams import print_to_stderr

NAN_AFTER_SIGUSR1 = """
    for number in range(1, 9):
        if number == 3:
            os.kill(os.getpid(), signal.SIGUSR1)
        step(nan if number == 6 else 1)
    print("finished")
"""


def test_sigusr1_neither_kills_record_nor_ends_its_watch(forked, tmp_path):
    done = forked.tfdbg("record", "-o", tmp_path / "out", training_script(tmp_path, NAN_AFTER_SIGUSR1))
    assert (done.status, done.stdout, "got SIGUSR1" in done.stderr) == (0, "finished\n", True)
    assert json.loads(forked.tfdbg("check", "--json", tmp_path / "out").stdout)["origin"]["step"] == 6


@pytest.mark.parametrize("form", [["check"], ["--stop", "fault"], ["--stop", "fault", "-x", "run_info"]])
def test_a_fault_after_sigusr1_is_found_with_no_terminal(form, forked, tmp_path):
    assert "NaN came from" in forked.tfdbg(*form, training_script(tmp_path, NAN_AFTER_SIGUSR1)).stdout


def test_a_handler_that_restores_the_default_can_die_of_its_signal(forked, tmp_path):
    body = """
        def save_and_die(number, frame):
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)
        signal.signal(signal.SIGUSR1, save_and_die)
        signal.raise_signal(signal.SIGUSR1)
    """
    assert forked.tfdbg("check", training_script(tmp_path, body)).status == -signal.SIGUSR1


@pytest.mark.skipif(not find_spec("lightning"), reason="lightning is not installed")
def test_lightning_sets_its_handler_and_requeues_a_slurm_job(forked, tmp_path):
    scontrol = tmp_path / "scontrol"
    scontrol.write_text('#!/bin/sh\necho scontrol "$@"\n')
    scontrol.chmod(0o755)
    body = """
        os.chdir(os.path.dirname(__file__))
        os.environ["PATH"] = os.getcwd() + os.pathsep + os.environ["PATH"]
        os.environ.update(SLURM_NTASKS="1", SLURM_JOB_ID="77", SLURM_PROCID="0", SLURM_LOCALID="0", SLURM_NODEID="0")
        import lightning
        class Module(lightning.LightningModule):
            def training_step(self, batch, index):
                if index == 1:
                    signal.raise_signal(signal.SIGUSR1)
                return self.model(batch).sum()
            def configure_optimizers(self):
                return optimizer
        module = Module()
        module.model = model
        trainer = lightning.Trainer(max_epochs=1, logger=False, enable_progress_bar=False, accelerator="cpu")
        trainer.fit(module, torch.utils.data.DataLoader(torch.randn(6, 4), 2))
    """
    done = forked.tfdbg("record", "-o", tmp_path / "out", training_script(tmp_path, body))
    assert (done.status, "scontrol requeue 77" in done.stdout) == (0, True), done.stderr


@pytest.mark.parametrize("form", [["check"], ["record", "-o"]])
def test_no_exception_from_a_handler_is_lost_and_the_watch_goes_on(form, forked, tmp_path):
    body = """
        class Preempted(Exception):
            pass
        def preempt(*_):
            raise Preempted
        signal.signal(signal.SIGALRM, preempt)
        step()
        caught = 0
        for attempt in range(200):
            try:
                signal.setitimer(signal.ITIMER_REAL, 0.0005 + attempt * 0.00005)
                while signal.getitimer(signal.ITIMER_REAL)[0] > 0:
                    step()
                step()
            except Preempted:
                caught += 1
                torch.set_grad_enabled(True)  # it can land in the optimizer's own `finally`, with or without tfdbg
        print("caught", caught)
    """
    output = [tmp_path / "out"] if "-o" in form else []
    done = forked.tfdbg(*form, *output, training_script(tmp_path, body))
    assert (done.status, done.stdout.partition("\n")[0]) == (0, "caught 200"), done.stdout + done.stderr
    assert "Preempted" not in done.stdout + done.stderr


@pytest.fixture
def timeouts():
    def time_out(*_):
        raise TimeoutError

    before = signal.signal(signal.SIGVTALRM, time_out)
    yield signal.SIGVTALRM
    assert signal.signal(signal.SIGVTALRM, before) is time_out


def test_a_debug_block_loses_no_exception_from_a_handler_that_was_set_before_it(timeouts):
    model = dense()
    with tfdbg_cli.debug(stop="fault", commands=[]):
        for _ in range(30):
            with pytest.raises(TimeoutError):
                signal.setitimer(signal.ITIMER_VIRTUAL, 0.002)
                while signal.getitimer(signal.ITIMER_VIRTUAL)[0]:
                    model.run(model.session)
                model.run(model.session)


def test_a_held_exception_passes_a_narrow_guard_and_gives_back_the_trace_function(timeouts, monkeypatch):
    before, theirs = sys.gettrace(), lambda *_: None
    with tfdbg_cli.debug(stop="fault", commands=[]), monkeypatch.context() as patches:
        patches.setattr(sys, "stderr", SimpleNamespace(write=len, flush=partial(signal.raise_signal, timeouts)))
        sys.settrace(theirs)
        try:
            with pytest.raises(TimeoutError):
                print_to_stderr("this suppresses OSError, and so TimeoutError")
            assert sys.gettrace() is theirs
        finally:
            sys.settrace(before)


@pytest.mark.parametrize("ui", ["curses", "readline"])
def test_a_job_that_is_preempted_at_the_prompt_saves(ui, tmp_path):
    body = """
        import signal
        def preempt(*_):
            raise RuntimeError
        signal.signal(signal.SIGTERM, preempt)
        try:
            root(4), root(9)
        except RuntimeError:
            print("saved")
    """
    with Terminal(["tfdbg", "--ui", ui, script(tmp_path, body)]) as terminal:
        terminal.wait_for_prompt()
        terminal.child.kill(signal.SIGTERM)
        assert (terminal.wait_for_exit(), "saved" in terminal.text, terminal.is_restored) == (0, True, True)


def test_ctrl_c_at_the_prompt_spares_a_data_loaders_worker_and_a_subprocess(tmp_path):
    if not find_spec("torch"):
        pytest.skip("torch is not installed")
    body = """
        import subprocess
        child = subprocess.Popen(["cat"], stdin=subprocess.PIPE)
        for batch in torch.utils.data.DataLoader(torch.randn(40, 4), 4, num_workers=1):
            model(batch).sum().backward()
        child.communicate()
        print("finished", child.returncode)
    """
    with Terminal(["tfdbg", training_script(tmp_path, body)]) as terminal:
        terminal.wait_for_prompt()
        terminal.type("abc")
        terminal.wait_for("tfdbg> abc")
        terminal.press("ctrl c")
        terminal.enter("detach")
        assert (terminal.wait_for_exit(), "finished 0" in terminal.text) == (0, True)


WORKER = """
    import multiprocessing, os, time
    def work(ready):
        try:
            ready.set()
            time.sleep(100)
        except KeyboardInterrupt:
            print("the worker was interrupted", flush=True)
    if __name__ == "__main__":
        context = multiprocessing.get_context(sys.argv[1])
        ready = context.Event()
        worker = context.Process(target=work, args=[ready])
        worker.start()
        ready.wait()
        root(4)
        print("working", flush=True)
        try:
            while worker.is_alive():
                root(4), time.sleep(0.02)
        except KeyboardInterrupt:
            worker.join()
            sys.exit(7)
"""


@pytest.mark.parametrize("method", ["fork", "spawn", "forkserver"])
def test_a_worker_gets_only_the_ctrl_c_that_is_meant_for_the_program(method, tmp_path):
    program = script(tmp_path, WORKER, "from onnx.reference import ReferenceEvaluator as Session")
    with Terminal(["tfdbg", "--stop", "fault", program, method]) as terminal:
        terminal.wait_for("working")
        terminal.press("ctrl c")
        terminal.enter("detach")
        terminal.wait_until(lambda: terminal.is_restored)
        assert b"worker was" not in terminal.transcript
        terminal.press("ctrl c")
        assert (terminal.wait_for_exit(), "the worker was interrupted" in terminal.text) == (7, True)


def test_ctrl_c_goes_to_the_program_when_there_is_no_prompt_to_open(tmp_path):
    body = """
        import signal
        signal.signal(signal.SIGINT, signal.default_int_handler)
        root(4), signal.raise_signal(signal.SIGINT), root(4)
    """
    assert run_tfdbg("--stop", "fault", script(tmp_path, body)).returncode == 130
