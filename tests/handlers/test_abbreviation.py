import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tfdbg_cli.handlers.render.abbreviation import shortened
from tfdbg_cli.shell.widths import cell_width

ONNX = "/encoder/layer.4/intermediate/intermediate_act_fn/Mul_1_output_0"
LORA = "base_model.model.transformer.h.11.attn.c_attn.lora_A.default.weight"


@pytest.mark.parametrize(
    ("name", "width", "shown"),
    [
        (ONNX, 80, ONNX),
        (ONNX, 56, "encoder/layer.4/intermediate/intermediate_act_fn/Mul_1…"),
        (ONNX, 34, "…layer.4…intermediate_act_fn/Mul_1"),
        (ONNX, 27, "…layer.4…int…e_act_fn/Mul_1"),
        (ONNX, 16, "…layer.4…Mul_1"),
        (LORA, 35, "…h.11…c_attn.lora_A.default.weight"),
        ("a_very_long_name_with_no_scope_17", 12, "a_v…scope_17"),
    ],
)
def test_whole_scopes_are_left_out_and_the_layers_number_stays(name, width, shown):
    assert shortened(name, width) == shown


@settings(derandomize=True, max_examples=300)
@given(st.text("ab1._/名\n", max_size=80), st.integers(1, 60))
def test_any_name_fits(name, width):
    assert cell_width(shortened(name, width)) <= width
