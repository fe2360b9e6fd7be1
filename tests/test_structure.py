"""The shape of the repository: no import circles, and no folder too long to read as a table of contents."""

import graphlib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MOST_FILES = 20


def find_circle(imports):
    """The modules of one circle, or an empty list."""
    try:
        graphlib.TopologicalSorter(imports).prepare()
    except graphlib.CycleError as error:
        return error.args[1][::-1]
    return []


def imports_in(package):
    """Counts imports inside functions and under TYPE_CHECKING too."""
    graph = pytest.importorskip("grimp").build_graph(package, cache_dir=None)
    return {module: graph.find_modules_directly_imported_by(module) for module in graph.modules}


def test_a_circle_is_found_even_if_its_imports_are_put_off(tmp_path, monkeypatch):
    (package := tmp_path / "circular").mkdir()
    (package / "__init__.py").touch()
    (package / "a.py").write_text("def f():\n    from circular import b\n")
    (package / "b.py").write_text("from typing import TYPE_CHECKING\nif TYPE_CHECKING:\n    import circular.a\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert set(find_circle(imports_in("circular"))) == {"circular.a", "circular.b"}


def test_no_modules_import_each_other_in_a_circle():
    imports = imports_in("tfdbg_cli")
    assert {"tfdbg_cli.handlers.catalog", "tfdbg_cli.ui.plain"} <= imports.keys()
    assert find_circle(imports) == []


def test_no_folder_holds_too_many_files():
    tops = [ROOT / name for name in ("tfdbg_cli", "handlers", "ui", "tests")]
    folders = [*tops, *(path for top in tops for path in top.rglob("*") if path.is_dir())]
    counts = {
        str(folder.relative_to(ROOT)): sum(path.is_file() for path in folder.iterdir())
        for folder in folders
        if "__pycache__" not in folder.parts
    }
    assert {folder: count for folder, count in counts.items() if count > MOST_FILES} == {}
