"""The private names of torch are checked on load, and used nowhere else."""

import ast
import runpy
from pathlib import Path

import pytest

from tfdbg_cli.core.errors import Unsupported

torch = pytest.importorskip("torch")
internals = pytest.importorskip("tfdbg_cli.runtimes.torch.internals")


def test_a_missing_name_is_named_on_load(monkeypatch):
    monkeypatch.delattr(torch.autograd, "_get_sequence_nr")
    with pytest.raises(Unsupported, match=r"needs torch\.autograd\._get_sequence_nr, which torch 2\."):
        runpy.run_path(internals.__file__)


def test_no_other_file_reads_a_private_attribute():
    allowed = {"sys._getframe", "copyreg._reconstructor", "peer._earlier"}
    own = Path(internals.__file__)
    found = {
        ast.unparse(node)
        for path in set(own.parent.rglob("*.py")) - set(own.parent.rglob("internals.py"))
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Attribute) and node.attr.startswith("_") and not node.attr.endswith("__")
        if ast.unparse(node.value) != "self"
    }
    assert found <= allowed
