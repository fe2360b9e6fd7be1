"""Writes one rank's runs, each whole or not at all. It keeps the recent runs and the first fault."""

import errno
import hashlib
import weakref
from collections import Counter, deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from importlib.metadata import version

from tfdbg_cli.core.errors import BadInput
from tfdbg_cli.core.protos import recording_pb2 as pb
from tfdbg_cli.core.unseen import Unseen
from tfdbg_cli.recording.evidence import FaultEvidence, FaultTest, gather_evidence, suspects, trouble_of
from tfdbg_cli.recording.format import layout
from tfdbg_cli.recording.format.encoding import EncodedRun, encode_unseen, source_lines, valid_utf8
from tfdbg_cli.recording.format.folder import Folder, open_folder, reason
from tfdbg_cli.recording.format.privacy import withhold_errors, withhold_source, withhold_values
from tfdbg_cli.recording.rank_info import RankInfo
from tfdbg_cli.recording.rank_state import Activity, RankState
from tfdbg_cli.recording.state_files import seal_state
from tfdbg_cli.recording.value_files import ValueFiles, fit_within
from tfdbg_cli.trace.faults import may_have_fault
from tfdbg_cli.trace.model import Tensor
from tfdbg_cli.trace.ops.kinds import OpKind
from tfdbg_cli.trace.run import Run
from tfdbg_cli.trace.source import is_user_file
from tfdbg_cli.trace.statistics import Statistics
from tfdbg_cli.trace.values import Value

DEFAULT_BUDGET = 256 << 20
UNLIMITED = 1 << 62
# Without --keep, up to 1,000 runs stay. Fewer stay if their .pb files are large, but never fewer than 20.
_MOST_RUNS, _FEWEST_RUNS, _MOST_STATISTICS_BYTES = 1000, 20, 256 << 20
_SUSPECTS_BYTES = 64 << 20


@dataclass(frozen=True)
class Policy:
    """What a recording holds, as the flags of `tfdbg record` set it."""

    values: bool = True
    source: bool = True
    budget: int = DEFAULT_BUDGET  # bytes of values, besides the evidence of the first fault
    keep: int | None = None  # how many recent runs stay
    light: bool = False  # only a faulty run is written with its tensors


class Writer:
    """Writes runs to one rank's folder. It has no lock, so the caller writes one run at a time.

    `may_be_faulty` is a cheap test that every run gets, and `is_fault` is the full analysis of those that pass it.
    A `live` writer records a job as it runs, and promises the reader to `write_ending`.
    The constructor raises BadInput if the location is taken or cannot be written to.
    """

    def __init__(
        self,
        location: str,
        policy: Policy,
        is_fault: FaultTest,
        rank_info: RankInfo,
        *,
        may_be_faulty: FaultTest = may_have_fault,
        live: bool = False,
    ) -> None:
        job = open_folder(location)
        if rank_info.attempt:  # or a restarted job would fail on finding its first attempt's recording
            job = job.child(f"restart-{rank_info.attempt}")
        self.job_location = job.location
        self.folder = _claim(job, policy, rank_info, live)
        self.values = ValueFiles(self.folder, policy.budget)
        self.first_fault: int | None = None
        self._policy = policy
        self._is_fault = is_fault
        self._may_be_faulty = may_be_faulty
        self._recent: deque[tuple[layout.RunFile, int]] = deque()  # the runs that may be dropped, with their sizes
        self._recent_bytes = 0
        self._has_state = False
        self._collectives = Counter[str]()
        self._source_files: dict[str, str] = {}
        self._weight_statistics: dict[int, tuple[weakref.ref[Value], Statistics | None]] = {}

    def write(
        self, run: Run, wanted: Sequence[Tensor], watched: Sequence[Tensor] = (), ended: float | None = None
    ) -> None:
        """Write a run with as many values as fit, the watched ones first. Raises OSError if some of it was lost."""
        self._measure(run)
        head = self._head(run, ended)
        suspect = self.first_fault is None and self._may_be_faulty(run)
        evidence = gather_evidence(run, self._is_fault) if suspect else FaultEvidence()
        if evidence.is_fault and self._policy.values:
            extras = [tensor for tensor in suspects(run) if tensor not in evidence.values]
            extras = fit_within(extras, _SUSPECTS_BYTES)
            if self._policy.light:
                # No other run has values, so this one must be enough to repeat the step: its feeds hold the batch and
                # the random state, and its weights come first in the budget.
                extras += run.feeds.values()
                wanted = [*run.graph.weights.values(), *available_values(run)]
            for tensor in extras:
                if (value := tensor.value_or_none()) is not None:
                    evidence.values[tensor] = value
        try:
            self._commit(run, head, evidence, wanted, watched)
        except OSError as error:
            # The disk may be full. Delete the old values and try again with only the evidence, then with no values.
            self.values.shrink_to(0)
            if evidence.is_fault and error.errno in (errno.ENOSPC, errno.EDQUOT):
                # The fault is what the recording is for, so it is worth the older half of the runs.
                for _ in range((len(self._recent) + 1) // 2):
                    self._drop_oldest_run()
            try:
                self._commit(run, head, evidence)
            except OSError:
                self.folder.remove(f"evidence-{run.number:08d}.npz")
                self._commit(run, head, FaultEvidence(evidence.is_fault))
            raise

    def write_outline(self, run: Run, ended: float) -> None:
        """Write a run without its tensors, whose values the program may have changed since."""
        outline = Run(run.runtime, run.fetches, label=run.label, number=run.number, rank=run.rank, kind=run.kind)
        outline.step, outline.light, outline.finished = run.step, True, run.finished
        outline.notices, outline.unseen = run.notices, run.unseen
        # A non-finite result is listed, so that the run does not pass as healthy.
        outline.results = [
            Tensor(result.name, result.dtype, result.shape, result.role, finite=False, stats=result.stats)
            for result in run.results
            if self.first_fault is not None and result.is_nonfinite()
        ]
        self._commit(outline, self._head(outline, ended), FaultEvidence())

    def write_ending(self, status: int, error: str | None, unseen: Sequence[Unseen], runs: int) -> None:
        if self._is_empty():
            return
        ending = pb.Ending(
            status=status,
            error=error and valid_utf8(error),
            first_fault=self.first_fault,
            unseen=map(encode_unseen, unseen),
            runs=runs,
        )
        if not (self._policy.values and self._policy.source):
            withhold_errors([ending], ending.unseen)
        self.folder.write(layout.ENDING_FILE, layout.seal(ending))

    def write_state(self, state: RankState) -> None:
        # A rank that crashed by itself before any run, as on a wrong argument, has nothing that is worth its folder.
        self._has_state = state.activity is not Activity.FAILED or state.collective is not None
        self.folder.write(layout.STATE_FILE, seal_state(state if self._policy.source else replace(state, frame=None)))

    def move(self, rank_info: RankInfo) -> None:
        """Make way for the ranks that this process is starting: move its files from the job's folder into its own.

        That is a rank's folder or, if `rank_info` has no rank, the launcher's.
        """
        job, rank = self.folder, rank_info.rank
        names = [name for name in job.names() if name != layout.HEADER_FILE]
        own = job.child(layout.LAUNCHER_FOLDER if rank is None else layout.rank_folder(rank))
        own.claim(layout.HEADER_FILE, layout.seal(_header(self._policy, rank_info, live=True)))
        for name in names:
            own.write(name, job.read(name))
            job.remove(name)
        job.remove(layout.HEADER_FILE)
        self.folder = self.values.folder = own

    def _is_empty(self) -> bool:
        return not (self._recent or self._has_state) and self.first_fault is None

    def close(self) -> None:
        """Give the folder back if no run was written, so that a corrected command can use it."""
        if self._is_empty():
            with suppress(OSError):
                self.folder.remove(layout.STATE_FILE)
                self.folder.remove(layout.HEADER_FILE)

    def _commit(
        self,
        run: Run,
        head: pb.RunHead,
        evidence: FaultEvidence,
        wanted: Sequence[Tensor] = (),
        watched: Sequence[Tensor] = (),
    ) -> None:
        encoded = EncodedRun(run, history=evidence.is_fault or bool(evidence.values))
        if self._policy.values:
            self.values.store_evidence(run, encoded, evidence, budgeted=not evidence.is_fault)
            self.values.store(run, encoded, wanted, watched, whole_budget=self._policy.light and evidence.is_fault)
        else:
            withhold_values(head, encoded.body)
        if self._policy.source:
            self._store_sources(run, encoded.body)
        else:
            withhold_source(head, encoded.body)
        file, content = layout.run_file(run.number, evidence.is_fault), layout.seal(head, encoded.body)
        self.folder.write(file.name, content)
        self._recent.append((file, len(content)))
        self._recent_bytes += len(content)
        if evidence.is_fault:
            self.first_fault = run.number
        with suppress(OSError):  # the next run tries again
            self._drop_old_runs()
        if evidence.is_fault:
            # The runs before the fault are never dropped from now on, since they show how it built up.
            self._recent.clear()
            self._recent_bytes = 0
            self.values.freeze()

    def _drop_old_runs(self) -> None:
        keep = self._policy.keep
        while len(self._recent) > (keep or _MOST_RUNS) or (
            not keep and len(self._recent) > _FEWEST_RUNS and self._recent_bytes > _MOST_STATISTICS_BYTES
        ):
            self._drop_oldest_run()

    def _drop_oldest_run(self) -> None:
        file, size = self._recent[0]
        self.folder.remove(file.name)
        self._recent.popleft()
        self._recent_bytes -= size
        self.values.forget(file.number)

    def _head(self, run: Run, ended: float | None) -> pb.RunHead:
        head = pb.RunHead(
            number=run.number,
            runtime=run.runtime.name,
            label=run.label and valid_utf8(run.label),
            finished=run.finished,
            error=run.error and valid_utf8(run.error),
            trouble=valid_utf8(trouble_of(run)),
            ended=ended,
            kind=run.kind.value,
            step=run.step,
        )
        for number, execution in enumerate(run.executions, 1):
            if execution.node.kind is OpKind.COLLECTIVE:
                group = str(execution.node.attributes.get("group", ""))
                sent_nonfinite = any(tensor.is_nonfinite() for tensor in execution.inputs)
                sequence = self._collectives[group]
                head.collectives.add(group=group, sequence=sequence, execution_id=number, sent_nonfinite=sent_nonfinite)
                self._collectives[group] += 1
        return head

    def _measure(self, run: Run) -> None:
        """Take the statistics that a live run would take on demand, since a recording may lack the values."""
        for tensor in (*run.feeds.values(), *run.results):
            if not tensor.read_in_part:
                tensor.statistics()
        for tensor in run.tensors:
            if tensor.stats is None and tensor.listed and tensor.cached_value is not None:
                tensor.statistics()
        known = self._weight_statistics
        for weight in run.graph.weights.values():
            if weight.stats is not None or (array := weight.cached_value) is None:
                continue
            key = id(array)
            if key not in known:
                known[key] = weakref.ref(array, partial(known.pop, key)), weight.statistics()
            weight.stats = known[key][1]

    def _store_sources(self, run: Run, body: pb.RunBody) -> None:
        """Copy each of the user's source files once. For a library, the frames' own lines are all that is kept."""
        for path in dict.fromkeys(frame.file for frame in body.frames):
            if path not in self._source_files:
                lines = source_lines(path, run) if is_user_file(path) else ()
                text = "".join(valid_utf8(line.rstrip("\n")) + "\n" for line in lines).encode()
                name = f"source-{hashlib.sha256(text).hexdigest()[:16]}.txt" if text else ""
                if name:
                    self.folder.write(name, text)
                self._source_files[path] = name
            if name := self._source_files[path]:
                body.sources.add(path=path, file=name)


def _header(policy: Policy, rank_info: RankInfo, live: bool) -> pb.Header:
    return pb.Header(
        writer=f"tfdbg {version('tfdbg-cli')}",
        rank=rank_info.rank,
        world_size=rank_info.world_size,
        values_withheld=not policy.values,
        source_withheld=not policy.source,
        writes_ending=live,
        light=policy.light,
    )


def _claim(job: Folder, policy: Policy, rank_info: RankInfo, live: bool) -> Folder:
    """Make this rank's folder and write its header. Raises BadInput if that would mix two recordings."""
    folder = job if rank_info.rank is None else job.child(layout.rank_folder(rank_info.rank))
    try:
        others = [name for name in job.names() if rank_info.rank is None or not _is_of_another_process(name)]
        if others or folder.names() or _holds_another_job(job, rank_info):
            raise FileExistsError
        folder.claim(layout.HEADER_FILE, layout.seal(_header(policy, rank_info, live)))
    except (FileExistsError, NotADirectoryError):
        raise BadInput(f"{job.location} already exists, and a recording never overwrites. Name a new folder.") from None
    except OSError as error:
        raise BadInput(f"Cannot record to {job.location}: {reason(error)}.") from None
    return folder


def _is_of_another_process(name: str) -> bool:
    return name == layout.LAUNCHER_FOLDER or bool(layout.RANK_FOLDER.fullmatch(name))


def _holds_another_job(job: Folder, rank_info: RankInfo) -> bool:
    """Whether rank 0's folder was written by a job of another size.

    A rank that the earlier job also had finds its own folder taken. This check stops the extra ranks of a larger job.
    """
    if not rank_info.rank:
        return False
    first = job.child(layout.rank_folder(0))
    with suppress(BadInput):  # rank 0 has not got that far
        header = layout.parse(pb.Header, layout.unseal(first, layout.HEADER_FILE).head, first, layout.HEADER_FILE)
        return header.world_size != rank_info.world_size
    return False


def available_values(run: Run, *, recompute: bool = False) -> list[Tensor]:
    """The tensors whose values are in memory, the most useful first. `recompute` adds those that can be loaded."""
    others = [*run.graph.weights.values(), *run.tensors]
    others += [tensor for execution in run.executions for tensor in execution.inputs if not tensor.producer]
    kept = [tensor for tensor in others if tensor.cached_value is not None]
    if recompute:
        kept += [tensor for tensor in others if tensor.cached_value is None and _is_worth_loading(tensor)]
    edges = (*run.feeds.values(), *run.results)
    return [*(tensor for tensor in edges if tensor.cached_value is not None or _is_worth_loading(tensor)), *kept]


def _is_worth_loading(tensor: Tensor) -> bool:
    """A large buffer of which the run touched only a part is left alone, so that the cost follows that part."""
    return tensor.load is not None and not tensor.read_in_part
