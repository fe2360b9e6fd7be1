import pytest

from tests.analysis.audit.auditing import assert_quiet
from tests.analysis.audit.stock_models import PROGRAMS


@pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.name)
def test_a_stock_model_is_quiet(program):
    pytest.importorskip(program.framework)
    result = assert_quiet(program.source(seed=0))
    assert (result.verdict, result.notes, result.seen.steps) == ("healthy", [], 8)
    assert result.seen.evaluations
