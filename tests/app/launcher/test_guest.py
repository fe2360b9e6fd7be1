"""The program behaves under tfdbg as it does alone, and nothing of ours outlasts the debugger."""

import gc
import os
import signal
import subprocess
import sys
import tempfile
import threading
import weakref
from contextlib import nullcontext

import numpy as np
import onnxruntime
import pytest
from onnx.reference import ReferenceEvaluator

import tfdbg_cli
from tests.app.scripts import REFERENCE, records_of, script
from tests.onnx_models import build, dense, node
from tests.support import Collector, check, debug, run_tfdbg
from tests.terminal import Terminal
from tfdbg_cli.app.wrap import decorate
from tfdbg_cli.runtimes.adapter import Attachment

SELF_PORTRAIT = """
    import atexit, pickle, threading, time
    class Mine: pass
    def portrait(when):
        print(when, sys.argv, sys.path[0], portrait.__code__.co_filename, end=' ')
        print(__name__, __package__, type(__builtins__), pickle.dumps(Mine()))
    portrait("now")
    atexit.register(portrait, "at exit")
    threading.Thread(target=lambda: (time.sleep(0.3), portrait("in a thread"))).start()
"""


@pytest.mark.parametrize("target", [["program.py"], ["-m", "program"]])
def test_a_script_sees_itself_as_under_python_until_its_last_hook(target, tmp_path):
    script(tmp_path, SELF_PORTRAIT)
    alone = subprocess.run([sys.executable, *target, "a b"], capture_output=True, text=True, cwd=tmp_path)
    assert len(alone.stdout.splitlines()) == 3
    assert run_tfdbg(*target, "a b", cwd=tmp_path).stdout == alone.stdout


def test_a_thread_that_outlives_sys_exit_is_still_watched(tmp_path):
    body = "import threading\nthreading.Timer(0.3, root, [-1]).start()\nsys.exit(0)"
    assert check(script(tmp_path, body))["origin"]["node"] == "root"


@pytest.mark.parametrize("form", [["check", "--json"], ["--json", "-x", "run -t 2"]])
def test_a_forked_child_keeps_its_status_says_that_it_is_unwatched_and_reports_nothing(form, tmp_path):
    body = """
        import os
        root(1)
        if not os.fork():
            sys.exit(int(root(9)))
        print("the child gave", os.waitstatus_to_exitcode(os.wait()[1]), root(4))
    """
    done = run_tfdbg(*form, script(tmp_path, body, REFERENCE))  # ONNX Runtime hangs as a forked child exits
    assert (done.returncode, len(done.stdout.splitlines())) == (0, 1)
    assert "the child gave 3 2.0" in done.stderr
    assert "a forked process runs unwatched" in done.stderr


def test_a_fault_in_an_asyncio_task_is_found_though_the_host_gathers_exceptions(tmp_path):
    body = """
        import asyncio
        async def serve(x):
            return root(x)
        async def main():
            await asyncio.gather(asyncio.to_thread(root, 4), serve(-1), return_exceptions=True)
        asyncio.run(main())
    """
    assert check(script(tmp_path, body))["origin"]["node"] == "root"


@pytest.mark.parametrize("ui", ["curses", "readline"])
def test_threads_of_an_asyncio_host_take_turns_at_a_real_prompt(ui, tmp_path):
    body = """
        import asyncio
        async def main():
            threads = [asyncio.to_thread(root, x) for x in (4, -1, 9, -1)]
            print("got", await asyncio.gather(*threads), root(-1))
        asyncio.run(main())
    """
    with Terminal(["tfdbg", "--ui", ui, "--stop", "fault", script(tmp_path, body)], timeout=25) as terminal:
        for mark in "7000", "7001", "7002":
            terminal.wait_until(lambda: terminal.text.rfind("NaN was born") > terminal.text.rfind("700"), "a stop")
            terminal.enter(f"eval 0 + {mark}")
            terminal.wait_until(lambda mark=mark: terminal.text.count(mark) > 1, "the answer")
            terminal.enter("continue")
        assert terminal.wait_for_exit() == 0
        assert "got [2.0, nan, 3.0, nan] nan" in terminal.text
        assert terminal.is_restored


def test_a_script_that_uses_only_the_reference_evaluator_is_watched(tmp_path):
    body = """
        from onnx.reference.ops import load_op
        load_op("", "Softsign").eval(np.float32([np.nan]))  # as an exporter folds a constant: not a run
        root(4), root(9), root(-1)
    """
    program = script(tmp_path, body, REFERENCE)
    origin = check(program)["origin"]
    assert (origin["node"], origin["run"]) == ("root", 3)
    done = run_tfdbg("--json", "-x", "run", "-x", "run", "-x", "eval `root_out`[0]", program)
    assert records_of(done)[-1]["data"]["values"] == 3


def footprint():
    gc.collect()
    return {
        "patches": [dict(vars(each)) for each in (onnxruntime.InferenceSession, ReferenceEvaluator)],
        "hooks": (list(sys.meta_path), sys.excepthook, threading.excepthook, sys.gettrace(), sys.stdout, sys.stderr),
        "signals": [signal.getsignal(number) for number in signal.valid_signals()],
        "descriptors": len(os.listdir("/dev/fd")),
        "threads": threading.active_count(),
        "files": os.listdir(tempfile.gettempdir()),
    }


@pytest.mark.parametrize("way", ["wrap", "debug", "debug that raises"])
def test_nothing_is_left_behind(way, tmp_path, monkeypatch):
    (tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "temporary"))
    model, commands = dense(), ["step", "inject bias 1", "continue", "run -p", "continue"]
    session = onnxruntime.InferenceSession(model.save(tmp_path)[0])
    before = footprint()
    if way == "wrap":
        wrapped = tfdbg_cli.wrap(session, commands=commands)
        model.run(wrapped), model.run(wrapped)
        del wrapped
    else:
        with pytest.raises(KeyError) if "raises" in way else nullcontext(), tfdbg_cli.debug(commands=commands):
            model.run(session), model.run(session)
            if "raises" in way:
                raise KeyError
    assert footprint() == before


def test_a_home_folder_that_cannot_be_written_costs_only_the_history(tmp_path):
    (home := tmp_path / "home").touch()  # a file, since permissions do not bind root
    folders = dict.fromkeys(["HOME", "XDG_CONFIG_HOME", "XDG_STATE_HOME", "XDG_CACHE_HOME"], str(home))
    with Terminal(["tfdbg", *dense().save(tmp_path)], env=folders, timeout=25) as terminal:
        terminal.enter("run")
        terminal.wait_for("relu_out")
        terminal.enter("config set mouse_mode false")
        terminal.wait_for("this session only")
        terminal.enter("exit")
        assert terminal.wait_for_exit() == 0


def test_dropped_runs_do_not_wait_for_pythons_collector_with_their_feeds():
    model = build([node("Sqrt", "root", ["x"])], {"x": np.ones(4 << 20, np.float32)})
    runs, most_alive = [], 0

    def serve(wrapped):
        nonlocal most_alive
        wrapped.add_tensor_filter(
            "never", lambda datum, tensor: runs.append(weakref.ref(datum._tensor.producer.inputs[0].cached_value))
        )
        for _ in range(40):
            model.run(wrapped)
            most_alive = max(most_alive, sum(each() is not None for each in runs))

    gc.disable()
    try:
        debug(model.session, ["run -f never"], serve)
    finally:
        gc.enable()
    assert len(runs) == 40 and most_alive < 20


def test_a_spawned_process_is_said_to_run_unwatched(tmp_path):
    body = """
        import multiprocessing
        if __name__ == "__main__":
            child = multiprocessing.get_context("spawn").Process(target=root, args=[-1])
            child.start()
            child.join()
            print("the child gave", child.exitcode, root(4))
    """
    done = run_tfdbg("check", script(tmp_path, body))
    assert "the child gave 0 2.0" in done.stdout and "a spawned process runs unwatched" in done.stderr


def test_wrapping_a_wrapper_replaces_it():
    model, first, second = dense(), Collector(), Collector()
    wrapped = decorate(decorate(model.session, Attachment(first)), Attachment(second))
    model.run(wrapped)
    assert (len(first.runs), len(second.runs), isinstance(wrapped, type(model.session))) == (0, 1, True)
