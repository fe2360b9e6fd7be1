import os
import signal
import subprocess
import sys

import numpy as np
import pytest

from tests.app.scripts import records_of, script
from tests.onnx_models import build, countdown, dense, floats, node
from tests.support import check, run_tfdbg
from tests.terminal import default_ctrl_c
from tfdbg_cli.app.cli.entry import main


def test_check_names_the_origin_in_at_most_20_lines(tmp_path, capsys):
    assert main(["check", *map(str, countdown().save(tmp_path))]) == 1
    assert "NaN was born at sampler/body/root (Sqrt, float32) in iteration 5" in capsys.readouterr().out

    names = [f"root{count}" for count in range(9)]
    nodes = [*(node("Sqrt", name, ["x"]) for name in names), node("Sum", "total", [name + "_out" for name in names])]
    assert main(["check", *map(str, build(nodes, {"x": floats([-1])}).save(tmp_path))]) == 1
    lines = capsys.readouterr().out.splitlines()
    assert len(lines) == 20
    assert all(name in lines[0] for name in names)


def test_check_replays_a_long_loop_only_if_it_went_wrong(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr("tfdbg_cli.app.checker._MAX_LOOP_EXECUTIONS", 10)
    assert main(["check", *map(str, countdown(50).save(tmp_path))]) == 1
    assert "root (Sqrt, float32) in iteration 5" in capsys.readouterr().out

    healthy = countdown(300_000)  # minutes, a node at a time
    next(each for each in healthy.proto.graph.initializer if each.name == "decrement").raw_data = bytes(4)
    assert main(["check", *map(str, healthy.save(tmp_path))]) == 0


def test_check_passes_a_healthy_model_and_a_known_finding(tmp_path):
    assert main(["check", *map(str, dense().save(tmp_path))]) == 0
    assert main(["check", *map(str, countdown().save(tmp_path)), "--ignore", "root"]) == 0


@pytest.mark.parametrize("arguments", [["missing.onnx"], ["check", "missing.py"], ["-m", "no_such_module"], ["."]])
def test_a_missing_target_is_one_message_and_status_2(arguments, capsys):
    assert main(arguments) == 2
    assert len(capsys.readouterr().err.splitlines()) == 1


@pytest.mark.parametrize(
    ("name", "flags", "way_on"),
    [
        ("weights.pt", [], "script that loads it"),
        ("train.ipynb", [], "tfdbg_cli.debug()"),
        ("inputs.npz", [], "--feed"),
        (".", ["--feed", "x.npy"], "for a model"),
    ],
)
def test_a_target_of_the_wrong_kind_is_told_the_way_on(name, flags, way_on, tmp_path, capsys):
    (tmp_path / name).touch()
    assert main(["check", str(tmp_path / name), *flags]) == 2
    assert way_on in capsys.readouterr().err


def test_a_failed_batch_command_is_status_2_and_later_ones_still_run(tmp_path, capsys):
    assert main([*map(str, dense().save(tmp_path)), "-x", "pt nothing", "-x", "run"]) == 2
    assert "add_bias_out" in capsys.readouterr().out.rpartition("tfdbg> run")[2]


@pytest.mark.parametrize("commands", [["run -f has_inf_or_nan"], ["break if nan", "continue"], ["run", "continue"]])
def test_waiting_for_a_fault_in_a_healthy_model_comes_back(commands, tmp_path, capsys):
    assert main([*map(str, dense().save(tmp_path)), *(word for each in commands for word in ("-x", each))]) == 0
    assert "the next run would get the same inputs" in capsys.readouterr().out


def test_stop_at_fault_ends_at_once_on_a_healthy_model(tmp_path, capsys):
    assert main(["--stop", "fault", "--ui", "batch", "-x", "why", *map(str, dense().save(tmp_path))]) == 0
    assert "No NaN" in capsys.readouterr().out


def test_the_demo_has_a_fault_and_reads_commands_from_standard_input():
    done = run_tfdbg("--json", stdin="\ufeff# find it\r\nrun\r\nwhy\r\n")
    assert [record["data"]["verdict"] for record in records_of(done)[:2]] == ["nonfinite"] * 2


def test_a_script_keeps_its_arguments_and_status_and_json_keeps_standard_output(tmp_path):
    program = script(tmp_path, "print(root(4), sys.argv[1:], __name__); sys.exit(7)")
    done = run_tfdbg("--json", "-x", "run", program, "--json", "-x", "a b")
    assert done.returncode == 7
    assert "2.0 ['--json', '-x', 'a b'] __main__" in done.stderr
    assert records_of(done)[0]["data"][0]["name"] == "root_out"


def test_exit_runs_a_modules_clean_up(tmp_path):
    script(tmp_path, "try:\n    root(4)\n    sys.exit(5)\nfinally:\n    print('cleaned')")
    done = run_tfdbg("-x", "exit", "-m", "program", cwd=tmp_path)
    assert (done.returncode, "cleaned" in done.stdout) == (0, True)


def test_exit_from_a_worker_thread_ends_the_whole_program(tmp_path):
    body = "import threading, time\nthreading.Thread(target=root, args=[4]).start()\ntime.sleep(200)\nsys.exit(5)"
    assert run_tfdbg("-x", "exit", script(tmp_path, body)).returncode == 0


def test_check_stops_a_script_at_its_first_fault(tmp_path):
    finding = check(script(tmp_path, "for x in 1, 4, -1:\n    root(x)\nopen(__file__ + '.done', 'w')"))
    assert (finding["origin"]["node"], finding["origin"]["run"]) == ("root", 3)
    assert not list(tmp_path.glob("*.done"))


def test_an_exception_is_a_fault_only_if_the_script_does_not_catch_it(tmp_path):
    bad = "session.run(None, {'x': np.zeros((2, 2), 'f')})"
    assert check(script(tmp_path, f"try:\n    {bad}\nexcept Exception:\n    root(1)"))["verdict"] == "healthy"
    assert check(script(tmp_path, bad))["verdict"] == "error"


def test_a_forked_child_and_a_wrap_inside_the_script_add_no_runs(tmp_path):
    body = """
        import os, tfdbg_cli
        if not (child := os.fork()):
            os._exit(int(root(9)))
        assert os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) == 3
        session = tfdbg_cli.wrap(session)
        session.add_tensor_filter("mine", lambda datum, tensor: False)
        root(1), root(-1)
    """
    assert check(script(tmp_path, body))["origin"]["run"] == 2


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGUSR1])
def test_a_signal_opens_the_debugger_at_the_next_run(number, tmp_path):
    body = f"import signal\nfor x in range(9):\n    root(x)\n    if x == 4: signal.raise_signal({int(number)})"
    done = run_tfdbg("--json", "--stop", "fault", "-x", "ri", script(tmp_path, body), preexec_fn=default_ctrl_c)
    assert (done.returncode, records_of(done)[0]["data"]["run"]) == (0, 6)


def test_a_debug_block_leaves_no_patch_or_hook_behind(tmp_path):
    import onnxruntime

    import tfdbg_cli

    def state():
        return dict(vars(onnxruntime.InferenceSession)), onnxruntime.InferenceSession, list(sys.meta_path)

    before, model = state(), dense()
    with tfdbg_cli.debug(commands=["inject bias 100", "run"]):
        edited = model.run(model.session)
    assert state() == before
    assert np.min(edited) > 50 > np.max(model.run(model.session))


def test_importing_and_help_load_no_runtime_and_no_toolkit():
    code = "import sys, tfdbg_cli.app.cli as cli\ntry: cli.main(['--help'])\nexcept SystemExit: print(*sys.modules)"
    loaded = set(subprocess.run([sys.executable, "-c", code], capture_output=True, text=True).stdout.split())
    assert "argparse" in loaded
    assert not loaded & {"numpy", "onnx", "onnxruntime", "torch", "jax", "tensorflow", "tvm", "urwid", "prompt_toolkit"}


@pytest.mark.parametrize("shell", ["bash", "zsh"])
def test_shell_completion_covers_every_form(shell, capsys):
    with pytest.raises(SystemExit):
        main(["--print-completion", shell])
    printed = capsys.readouterr().out
    assert all(word in printed for word in ("record", "--no-values", "--stop", "--rtol"))


@pytest.mark.parametrize("line_end", ["\r\n", "\r"])
def test_a_command_file_is_read_whatever_its_line_ends(line_end):
    done = run_tfdbg("--json", stdin=line_end.join(["# first", "run", "list_tensors", ""]))
    assert [record["command"] for record in records_of(done)] == ["run", "list_tensors"]


def test_a_reader_that_leaves_early_changes_neither_the_status_nor_standard_error(tmp_path):
    reading, writing = os.pipe()
    os.close(reading)
    command = [sys.executable, "-m", "tfdbg_cli", "check", script(tmp_path, "root(-1)")]
    done = subprocess.run(command, stdout=writing, stderr=subprocess.PIPE, text=True)
    os.close(writing)
    assert (done.returncode, done.stderr) == (1, "")


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("python train.py --lr 1", 'leave out "python": tfdbg train.py --lr 1'),
        ("check python3 -m train", 'leave out "python3": tfdbg check -m train'),
        ("chek train.py", "Did you mean: tfdbg check"),
        ("chek", "Did you mean: tfdbg check"),
        ("--json check train.py", "must come first: tfdbg check --json train.py"),
        ("record train.py -o out", "-o comes after train.py"),
        ("notes.txt", "notes.txt is not a kind of file that tfdbg opens"),
        ("job.sh", "is a shell script"),
        ("model.engine", "a kind of model that tfdbg does not open"),
    ],
)
def test_a_mistake_on_the_command_line_is_named(words, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for name in "train.py", "notes.txt", "job.sh", "model.engine":
        (tmp_path / name).write_text("some text")
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize("arguments", [["--"], ["--", "-x"], ["a", "--", "--", "b"], ["-h", "--version"]])
@pytest.mark.parametrize("name", ["program.py", "program"])
def test_a_script_gets_its_arguments_word_for_word(name, arguments, tmp_path, capsys):
    (tmp_path / name).write_text("#!/usr/bin/env python\nimport sys; print(sys.argv[1:])")
    main(["--ignore", "x.py", "--", str(tmp_path / name), *arguments])
    assert capsys.readouterr().out == f"{arguments}\n"
