import shutil
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

import tfdbg_cli

ROOT = Path(__file__).parents[2]


def test_the_wheel_holds_the_whole_tree_and_runs_outside_the_checkout(tmp_path):
    pytest.importorskip("build.__main__")  # pip leaves a folder called build in the checkout
    source = tmp_path / "source"
    for folder in ("tfdbg_cli", "handlers", "ui"):
        # Without the two links, as in a checkout on a file system that has none.
        shutil.copytree(ROOT / folder, source / folder, ignore=shutil.ignore_patterns("handlers", "ui", "__pycache__"))
    for file in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / file, source)
    expected = {
        ("" if file.is_relative_to(source / "tfdbg_cli") else "tfdbg_cli/") + file.relative_to(source).as_posix()
        for file in source.glob("*/**/*.*")
    }
    build = [sys.executable, "-m", "build", "--wheel", "--no-isolation", "-o", tmp_path, source]
    subprocess.run(build, check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert {name for name in wheel.namelist() if ".dist-info" not in name} == expected
        wheel.extractall(tmp_path / "installed")

    # With ONNX Runtime hidden, as in a plain install.
    code = (
        "import sys; sys.modules['onnxruntime'] = None\n"
        "import tfdbg_cli.app.cli as cli, tfdbg_cli.ui as ui\n"
        "assert 'installed' in ui.__file__\n"
        "assert cli.main(['-x', 'run']) == 0\n"
        "assert not {'torch', 'jax', 'tensorflow', 'tvm'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", code], cwd=tmp_path / "installed", capture_output=True, text=True)
    assert (done.returncode, "was born at" in done.stdout) == (0, True), done.stderr


def test_every_public_name_loads_and_is_in_the_manual():
    from tfdbg_cli import plugin, testing

    manual = (ROOT / "docs/api.md").read_text()
    for module in (tfdbg_cli, plugin, testing):
        for name in module.__all__:
            assert getattr(module, name) is not None
            assert f"`{name}" in manual
