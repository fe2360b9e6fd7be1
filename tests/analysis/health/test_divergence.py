"""Comparing light recordings by step."""

import pytest

from tests.recording.light_job import light_steps
from tests.recording.support import recorder_for
from tfdbg_cli.analysis.diff.tolerance import Tolerance
from tfdbg_cli.app.diff.light import compare_lightly
from tfdbg_cli.app.diff.sides import read_recording
from tfdbg_cli.core.errors import Unsupported
from tfdbg_cli.shell.output import Screen


@pytest.fixture
def against_original(tmp_path):
    def side(name, steps, **options):
        recorder = recorder_for(tmp_path / name, light=True)
        light_steps(recorder, steps, **options)
        recorder.close()
        return read_recording(str(tmp_path / name))

    return lambda *job, **options: compare_lightly(side("a", range(1, 31)), side("b", *job, **options), Tolerance())


def test_resumed_job_that_repeats_the_original_is_the_same(against_original):
    finding = against_original(range(11, 41)).to_json()
    assert (finding["verdict"], finding["steps"]) == ("same", 20)


def test_first_step_that_differs_is_named(against_original):
    comparison = against_original(range(11, 41), loss=lambda step: (2 if step >= 17 else 1) / step)
    origin = comparison.to_json()["origin"]
    assert (origin["step"], origin["tensor"], origin["a"], origin["b"]) == (17, "loss", 1 / 17, 2 / 17)
    assert "identical up to step 16" in " ".join(line.text for line in comparison.lines(Screen(100, 30, False)))


def test_weight_that_has_a_gradient_in_only_one_job_differs(against_original):
    ranked = against_original(range(11, 41), weights=1).to_json()["ranked"]
    assert (ranked[-1]["tensor"], ranked[-1]["b"]) == ("layers.1.weight.grad", None)


def test_jobs_with_no_step_in_common_are_not_called_the_same(against_original):
    with pytest.raises(Unsupported, match="no training step in common"):
        against_original(range(50, 60))
