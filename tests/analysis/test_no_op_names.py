"""Analysis goes by an op's kind. It may print an op's name, or compare it with another's, but knows none itself."""

import ast
import re
from pathlib import Path

import pytest
from onnx import defs

ROOT = Path(__file__).parents[2]
ONNX_OPS = {schema.name for schema in defs.get_all_schemas()}


def is_attribute(tree, name):
    return isinstance(tree, ast.Attribute) and tree.attr == name


def is_text(tree):
    return isinstance(tree, ast.Constant) and isinstance(tree.value, str)


def knows_an_op(tree):
    match tree:
        case ast.Constant(str(text)):
            return text in ONNX_OPS or bool(re.search(r"\baten\W", text))
        case ast.Compare(left, operators, others):
            sides = [left, *others]
            is_literal = any(map(is_text, sides)) or isinstance(operators[0], ast.In | ast.NotIn)
            return is_literal and any(is_attribute(side, "op") or is_attribute(side, "attributes") for side in sides)
        case ast.Attribute(value, method):
            return is_attribute(value, "op") or (is_attribute(value, "attributes") and method == "get")
        case ast.Subscript(value):
            return is_attribute(value, "op") or is_attribute(value, "attributes")
        case ast.Match(subject):
            return is_attribute(subject, "op")
    return False


def offending_lines(source):
    return [tree.lineno for tree in ast.walk(ast.parse(source)) if knows_an_op(tree)]


@pytest.mark.parametrize(
    "source",
    ['node.op == "mm"', "node.op in NAMES", "node.op.lower()", '{"MatMul": 1}', '"aten.mm"', 'node.attributes["eps"]'],
)
def test_the_scan_notices_each_way_of_knowing_an_op(source):
    assert offending_lines(source)


def test_analysis_knows_no_op_by_name():
    paths = [*(ROOT / "tfdbg_cli/analysis").rglob("*.py"), *(ROOT / "handlers/explain").glob("*.py")]
    assert paths
    assert [f"{path}:{line}" for path in paths for line in offending_lines(path.read_text("utf-8"))] == []
