"""A release that lacks a private name is refused by that name."""

import onnx.reference
import onnxruntime
import pytest

from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.runtimes.onnx import internals


class Renamed:
    def __init__(self):
        self._model_path = self._model_bytes = self._sess_options_initial = self._handle = self.proto_ = None


@pytest.mark.parametrize(
    ("module", "name", "check", "message"),
    [
        (onnxruntime, "InferenceSession", internals.check_onnxruntime, r"ONNX Runtime \S+ lacks Renamed\._sess,"),
        (onnx.reference, "ReferenceEvaluator", internals.check_evaluator, r"onnx \S+ lacks Renamed\.new_ops_,"),
    ],
)
def test_a_missing_private_name_is_named(monkeypatch, module, name, check, message):
    check()
    monkeypatch.setattr(module, name, Renamed)
    with pytest.raises(Unsupported, match=message):
        check()
