"""`check` and `exit` give their answer and end, whatever the program does about it."""

import json
import subprocess
import sys

import pytest

from tests.app.scripts import script, training_script

PRODUCER = """
    import atexit, multiprocessing
    atexit.register(print, "cleaned up")
    batches = multiprocessing.Queue(2)
    def produce():
        for number in range(100):
            batches.put(nan if number == 3 else 1.0)
    producer = {}(target=produce)
    producer.start()
"""
STUBBORN = {
    "a producer thread": [PRODUCER.format("threading.Thread"), "while True: step(batches.get())"],
    "a producer process": [PRODUCER.format("multiprocessing.Process"), "while True: step(batches.get())"],
    "clean-up that waits for the producer": [
        PRODUCER.format("threading.Thread"),
        "try:\n    while True: step(batches.get())\nfinally:\n    producer.join()",
    ],
    "a bare except": ["while True:\n    try: step(nan)\n    except: pass"],
    "a bare except that sleeps": ["while True:\n    try: step(nan)\n    except: time.sleep(0.1)"],
    "os._exit in clean-up": ["try: step(nan), step(nan)\nfinally: os._exit(0)"],
}


@pytest.mark.parametrize("program", STUBBORN)
@pytest.mark.parametrize(("form", "status"), [(["check"], 1), (["--stop", "fault", "-x", "exit"], 0)])
def test_the_fault_is_printed_once_and_the_process_ends(program, form, status, forked, tmp_path):
    done = forked.tfdbg(*form, training_script(tmp_path, *STUBBORN[program]))
    assert (done.status, done.stdout.count("NaN came from")) == (status, 1), done.stderr
    if program.startswith("a producer"):
        assert "cleaned up" in done.stdout


def test_slow_clean_up_is_given_its_time(forked, tmp_path):
    body = "try: step(nan), step()\nfinally: time.sleep(1), print('saved')"
    done = forked.tfdbg("check", training_script(tmp_path, body))
    assert (done.status, done.stdout.splitlines()[0]) == (1, "saved")


def test_a_run_that_is_open_at_os_exit_is_checked_and_recorded(forked, tmp_path):
    program = training_script(tmp_path, "step(), step(nan), os._exit(0)")
    assert forked.tfdbg("record", "-o", tmp_path / "out", program).status == 0
    for target in program, tmp_path / "out":
        done = forked.tfdbg("check", "--json", target)
        assert (done.status, json.loads(done.stdout)["origin"]["step"]) == (1, 2)


def test_diff_does_not_pass_a_script_that_ends_the_process(forked, tmp_path):
    program = training_script(tmp_path, "step(), os._exit(0)")
    done = forked.tfdbg("diff", "--compiled", program)
    assert (done.status, "nothing was compared" in done.stderr) == (2, True)


@pytest.mark.parametrize("ending", ["sys.stdout.close()", "sys.stdout = None", "import os; os.close(1)"])
def test_the_finding_is_printed_though_the_program_closed_standard_output(ending, forked, tmp_path):
    done = forked.tfdbg("check", training_script(tmp_path, ending, "step(nan)"))
    assert (done.status, "NaN came from" in done.stdout) == (1, True)


@pytest.mark.parametrize("form", ["check", "check --json", "--stop fault -x why"])
def test_streams_that_are_closed_from_the_start_change_no_status(form, tmp_path):
    line = f'"$0" -m tfdbg_cli {form} "$1" <&- >&- 2>&-'
    program = script(tmp_path, "print(root(-1))")
    assert subprocess.run(["sh", "-c", line, sys.executable, program]).returncode == ("check" in form)


def test_an_excepthook_that_raises_is_reported_as_python_does(forked, tmp_path):
    done = forked.tfdbg("check", training_script(tmp_path, "sys.excepthook = lambda *_: 1 / 0\nraise KeyError(3)"))
    headings = [line for line in done.stderr.splitlines() if line and not line.startswith((" ", "Traceback"))]
    assert headings == [
        "Error in sys.excepthook:",
        "ZeroDivisionError: division by zero",
        "Original exception was:",
        "KeyError: 3",
    ]
    assert (done.status, "tfdbg_cli" in done.stderr) == (1, False)
