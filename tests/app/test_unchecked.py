"""What tfdbg did not see is never passed as healthy."""

import json
import subprocess
import sys
from importlib.util import find_spec

import pytest

from tests.app.scripts import script, training_script
from tests.support import check, run_tfdbg
from tfdbg_cli.app.cli.entry import main


def verdict(done):
    finding = json.loads(done.stdout)
    return done.status, finding["verdict"], finding["unseen"]


def test_a_program_with_no_run_is_unchecked(tmp_path, capsys):
    (tmp_path / "none.py").write_text("import numpy\nnumpy.float32('nan')")
    assert main(["check", str(tmp_path / "none.py")]) == 2
    assert capsys.readouterr().out.startswith("Unchecked. Not seen: any run.")
    assert main(["--stop", "fault", str(tmp_path / "none.py")]) == 0
    assert "made no run" in capsys.readouterr().err


GIVES_UP = """
    from unittest import mock
    step()
    with mock.patch("tfdbg_cli.runtimes.eager.builder.RunBuilder.add", side_effect=MemoryError):
        step()
    step()
"""


def test_a_watch_that_gave_up_is_unchecked_unless_it_finds_a_fault_later(forked, tmp_path):
    program = training_script(tmp_path, GIVES_UP)
    assert verdict(forked.tfdbg("check", "--json", program))[:2] == (2, "unchecked")
    assert "is unchecked. Not seen:" in forked.tfdbg("--stop", "fault", program).stderr
    forked.tfdbg("record", "-o", tmp_path / "out", program)
    assert verdict(forked.tfdbg("check", "--json", tmp_path / "out"))[:2] == (2, "unchecked")
    assert verdict(forked.tfdbg("check", "--json", training_script(tmp_path, GIVES_UP, "step(nan)")))[0] == 1


@pytest.mark.parametrize(
    ("body", "unseen"),
    [
        ("import multiprocessing\nwith multiprocessing.Pool(1) as pool: pool.map(abs, [1])", ["child processes"]),
        ("os.wait() if os.fork() else os._exit(0)", ["child processes"]),
        ("import subprocess\nsubprocess.run([sys.executable, '-c', ''])", ["child processes"]),
        ("threading.Thread(target=torch.ones(1).neg().sqrt).start()", ["ops outside modules on other threads"]),
        ("list(torch.utils.data.DataLoader(range(2), num_workers=1))", []),
        ("import subprocess\nsubprocess.run(['true'])", []),
    ],
)
def test_a_part_that_was_not_seen_is_named_and_the_rest_is_judged(body, unseen, forked, tmp_path):
    program = training_script(tmp_path, "step()", body)
    assert verdict(forked.tfdbg("check", "--json", program)) == (0, "healthy", unseen)
    assert all(part in forked.tfdbg("check", program).stdout.splitlines()[0] for part in unseen)


def test_an_ignored_fault_does_not_hide_the_programs_own_status(tmp_path):
    assert run_tfdbg("check", "--ignore", "root", script(tmp_path, "root(-1), sys.exit(3)")).returncode == 3


@pytest.mark.parametrize(
    ("body", "expected"),
    [("step()", (0, "healthy")), ("step()\nraise KeyError", (1, "error")), ("step()\nsys.exit(3)", (1, "error"))],
)
def test_a_recording_of_a_job_that_crashed_does_not_pass(body, expected, forked, tmp_path):
    forked.tfdbg("record", "-o", tmp_path / "out", training_script(tmp_path, body))
    assert verdict(forked.tfdbg("check", "--json", tmp_path / "out"))[:2] == expected


def test_a_recording_without_its_fault_file_does_not_pass(forked, tmp_path):
    forked.tfdbg("record", "-o", tmp_path / "out", training_script(tmp_path, "step(), step(nan)"))
    (fault_file,) = (tmp_path / "out").glob("*.fault.pb")
    fault_file.unlink()
    assert verdict(forked.tfdbg("check", "--json", tmp_path / "out"))[:2] == (2, "unchecked")


# Each program runs twice, and the second result is NaN if its argument is negative.
PROGRAMS = {
    "torch": "model = torch.nn.Linear(1, 1)\nfor x in 1, number: model(torch.tensor([x]).sqrt()).sum().backward()",
    "jax": "f = jax.jit(jax.value_and_grad(jax.numpy.sqrt))\nf.lower(1.0)\nfor x in 1.0, number: f(x)",
    "tensorflow": "f = tensorflow.function(jit_compile=False)(lambda x: tensorflow.sqrt(x))\nf(1.0), f(number)",
    "onnxruntime": "for x in 1, number: root(x)",
}


@pytest.mark.parametrize("package", PROGRAMS)
def test_a_runtime_whose_adapter_cannot_load_has_its_results_checked(package, tmp_path):
    if not find_spec(package):
        pytest.skip(f"{package} is not installed")
    adapter = f"tfdbg_cli.runtimes.{package.removesuffix('runtime')}.adapter"
    head = f"import warnings; warnings.simplefilter('error', UserWarning); sys.modules[{adapter!r}] = None\n"
    head += f"import {package}\nfrom onnxruntime import InferenceSession as Session"
    program = script(tmp_path, f"number = float(sys.argv[1])\n{PROGRAMS[package]}", head)
    cases = (4, "unchecked"), (-1, "nonfinite")
    for number, expected in cases if package == "onnxruntime" else cases[1:]:  # the others take seconds to import
        finding = check(program, number)
        assert (finding["verdict"], finding["unseen"]) == (expected, [f"{package}'s ops"])


def test_pytest_says_when_it_watched_nothing(tmp_path):
    (tmp_path / "test_it.py").write_text("def test_it(): pass")
    command = [sys.executable, "-m", "pytest", "--tfdbg", "-p", "no:cacheprovider", tmp_path]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert (done.returncode, "tfdbg: Nothing was watched" in done.stdout) == (0, True)
