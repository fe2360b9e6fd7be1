import pytest

from tests.runtimes.torch.rescue.jobs import (
    BAD_ROW,
    BAD_STEP,
    DEFAULTS,
    alone,
    assert_identical,
    job,
    saved_by,
    succeeded,
)

MODEL = f"torch.compile({DEFAULTS['model']}, backend='aot_eager')"


@pytest.fixture(autouse=True)
def fresh_compiler():
    pytest.importorskip("torch").compiler.reset()


def test_the_bad_row_is_found_and_its_step_skipped(tmp_path):
    expected, _ = alone(job(tmp_path, model=MODEL, passed_over=(BAD_STEP,)))
    samples, _, _ = succeeded(path := job(tmp_path, model=MODEL), ["samples", "skip", "continue"])
    assert [sample["row"] for sample in samples if sample["part"]] == [BAD_ROW]
    assert_identical(saved_by(path)[0], expected)


def test_the_update_uses_what_the_retry_gives(tmp_path):
    expected = alone(job(tmp_path, model=MODEL, damage=f"X[{BAD_STEP - 1}, 0, {BAD_ROW}, 2] = 1"))
    commands = ["retry", "break log", "continue", f"inject log[{BAD_ROW}, 2] 0", "detach"]
    succeeded(path := job(tmp_path, model=MODEL), commands)
    assert_identical(saved_by(path), expected)
