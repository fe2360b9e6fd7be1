import pytest

pytest.importorskip("tvm")
