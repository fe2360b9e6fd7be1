from pathlib import Path

import numpy as np

from tests.recording.support import is_fault
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.recording.format.layout import seal
from tfdbg_cli.recording.opening import open_recording
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.runs import as_runs
from tfdbg_cli.recording.writer import Policy, Writer
from tfdbg_cli.trace.model import Execution, Node, Phase, Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Capability, Run, RunKind, Runtime


def run_of_one_op(number, kind, step, node, inputs, output, rank=None):
    run = Run(Runtime("toy", Capability.NONE), number=number, rank=rank, watched=True, finished=True)
    run.place_in_job(kind, step)
    run.add(Execution(node, inputs, [Tensor.of(node.name, np.float32([output]))]))
    run.results = run.tensors[:]
    return run


def kinds_and_steps(folder):
    """Those of each outline, once they are known to be those of the run."""
    runs = as_runs(open_recording(str(folder)).runs)
    outlines = [runs.outline(position) for position in range(len(runs))]
    found = [(outline.kind, outline.step) for outline in outlines]
    assert found == [(run.kind, run.step) for run in runs]
    return found


def test_runs_and_their_outlines_keep_kind_and_step(tmp_path):
    expected = [(RunKind.INFERENCE, None), (RunKind.TRAINING, 41), (RunKind.EVALUATION, 41)]
    writer = Writer(str(tmp_path), Policy(), is_fault, RankInfo())
    for number, (kind, step) in enumerate(expected, 1):
        writer.write(run_of_one_op(number, kind, step, Node("add", "add"), [], 1), [])
    assert kinds_and_steps(tmp_path) == expected


def test_origin_in_an_earlier_run_that_was_not_recorded_keeps_its_own_step(tmp_path):
    earlier = run_of_one_op(1, RunKind.TRAINING, 7, Node("log", "log", OpKind.LOG), [], np.nan)
    later = run_of_one_op(2, RunKind.TRAINING, 8, Node("neg", "neg", OpKind.ELEMENTWISE), earlier.tensors, np.nan)
    Writer(str(tmp_path), Policy(), is_fault, RankInfo()).write(later, later.results)
    run = open_recording(str(tmp_path)).first_shown
    (source,) = run.results[0].sources()
    assert (run.step, source.producer.step) == (8, 7)


def test_sender_on_another_rank_keeps_its_own_step(tmp_path):
    for rank, sent in enumerate([1, np.nan]):
        run = run_of_one_op(1, RunKind.TRAINING, 10 + rank, Node("log", "log", OpKind.LOG), [], sent, rank)
        received = Tensor.of("sum", np.float32([np.nan]))
        run.add(Execution(Node("sum", "all_reduce", OpKind.COLLECTIVE), run.results, [received]))
        run.results = [received]
        Writer(str(tmp_path), Policy(), is_fault, RankInfo(rank, 2)).write(run, run.tensors)
    (sent,) = open_recording(str(tmp_path)).runs[0].results[0].sources()
    assert (sent.producer.rank, sent.producer.step) == (1, 11)


def test_run_recorded_without_a_kind_gets_one_from_its_own_phases(tmp_path):
    trains = run_of_one_op(1, RunKind.TRAINING, None, Node("grad", "log", phase=Phase.BACKWARD), [], np.nan)
    infers = run_of_one_op(2, RunKind.INFERENCE, None, Node("neg", "neg"), trains.tensors, np.nan)
    for run, expected in ((trains, RunKind.TRAINING), (infers, RunKind.INFERENCE)):
        folder = tmp_path / expected
        Writer(str(folder), Policy(), is_fault, RankInfo()).write(run, [])
        (file,) = folder.glob("run-*.pb")
        envelope = pb.Envelope.FromString(file.read_bytes())
        head = pb.RunHead.FromString(envelope.head)
        head.ClearField("kind")
        file.write_bytes(seal(head, pb.RunBody.FromString(envelope.body)))
        assert kinds_and_steps(folder) == [(expected, None)]


def test_released_recording_has_kinds_and_no_steps():
    folder = Path(__file__).with_name("version_1")
    assert kinds_and_steps(folder / "graph") == [(RunKind.INFERENCE, None)]
    assert kinds_and_steps(folder / "job") == [(RunKind.TRAINING, None)] * 6
