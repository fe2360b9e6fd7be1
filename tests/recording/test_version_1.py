"""The recordings in version_1/ are never made again: every release must read them as they are."""

from pathlib import Path

import ml_dtypes
import numpy as np
from numpy.testing import assert_array_equal

from tests.recording.support import commands_on, finding_in
from tfdbg_cli.recording.opening import open_recording

FOLDER = Path(__file__).with_name("version_1")


def test_saved_graph_keeps_its_values_profile_and_origin():
    run = open_recording(str(FOLDER / "graph")).first_shown
    assert_array_equal(run.named("narrow_out")[0].value(), np.array([-1, 2, 3], ml_dtypes.bfloat16), strict=True)
    assert run.named("label_out")[0].value().tolist() == ["één", "two"]
    assert run.profile.timings
    origin = finding_in(FOLDER / "graph")["origin"]
    assert (origin["node"], origin["index"]) == ("second", [2])


def test_job_of_two_ranks_keeps_its_source_and_its_links():
    _, why, source = commands_on(FOLDER / "job", "runs 3 -r 0", "why", "ps /job/train.py")
    origin = why["data"]["origin"]
    assert (origin["rank"], origin["run"], origin["file"], origin["line"]) == (1, 2, "/job/train.py", 9)
    assert "torch.log(price)" in source["text"]
