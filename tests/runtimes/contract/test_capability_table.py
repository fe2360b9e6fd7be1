import pytest

from docs.make_runtimes import PAGE, table


def test_the_published_table_is_what_the_adapters_declare():
    for framework in ("torch", "jax", "tensorflow", "tvm", "openvino"):
        pytest.importorskip(framework)
    assert table() in PAGE.read_text(), "run python -m docs.make_runtimes"
